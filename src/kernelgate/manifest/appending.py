"""Adds entries and cases to a manifest, keeping its comments, layout and encoding."""

import tomllib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from ..errors import UsageError
from ..records.case import Case, Kind, Params
from .project import Project
from .toml_files import (
    BYTE_ORDER_MARK,
    declared_encoding,
    format_assignments,
    format_key,
    format_multiline_array,
    format_value,
    is_valid_toml,
)


class ManifestEditor:
    """Collects edits to a project's manifest. Nothing is written before `save`."""

    def __init__(self, project: Project) -> None:
        """Read the project's manifest, if it exists yet, and note its encoding and line endings."""
        self._path = project.manifest
        data = self._path.read_bytes() if self._path.exists() else b""
        self._encoding = declared_encoding(data)
        self._original = data.decode(self._encoding)
        # The existing text with any edits, and the new tables that will follow it.
        self._text = self._original.removeprefix(BYTE_ORDER_MARK)
        self._added = ""
        self._newline = "\r\n" if "\r\n" in self._text else "\n"

    def extend(self, key: str, values: Sequence[Any]) -> None:
        """Add to a top-level list of the manifest those values that it lacks, creating the list if needed."""
        existing = tomllib.loads(self._text).get(key)
        listed = existing if isinstance(existing, list) else [existing]
        new = [value for value in values if value not in listed]
        if not new:
            return
        if existing is None:
            self._insert_list(key, new)
            return
        import tomlkit  # few runs need it

        document: Any = tomlkit.parse(self._text)
        if not isinstance(existing, list):
            document[key] = tomlkit.value(format_value([existing]))
        is_array_of_tables = isinstance(document[key], tomlkit.items.AoT)
        for value in new:
            document[key].append(value if is_array_of_tables else tomlkit.value(format_value(value)))
        self._text = tomlkit.dumps(document)

    def _insert_list(self, key: str, values: list[Any]) -> None:
        """Insert a new top-level list at the start of the manifest, below any `#:schema` line."""
        lines = self._text.splitlines(keepends=True)
        position = 1 if self._text.startswith("#:schema") else 0
        array = format_value(values) if len(values) == 1 else format_multiline_array(values)
        assignment = f"{key} = {array}\n"
        if "".join(lines[position:]).startswith(("[", "#")):  # a table or a comment follows
            assignment += "\n"
        lines.insert(position, assignment.replace("\n", self._newline))
        self._text = "".join(lines)

    def remove_unguarded(self, paths: Collection[str], reason_begins: str) -> None:
        """Remove paths from the `[[unguarded]]` entries whose reason begins so, and drop entries left empty."""
        entries = tomllib.loads(self._text).get("unguarded", [])
        if not isinstance(entries, list) or not any(path in paths for entry in entries for path in entry["paths"]):
            return
        import tomlkit

        document: Any = tomlkit.parse(self._text)
        for index, entry in reversed(list(enumerate(document["unguarded"]))):
            if entry["reason"].startswith(reason_begins) and isinstance(entry["paths"], list):
                for path in set(paths).intersection(entry["paths"]):
                    entry["paths"].remove(path)
                if not entry["paths"]:
                    del document["unguarded"][index]
        if not document["unguarded"]:
            del document["unguarded"]
        self._text = tomlkit.dumps(document)

    def add_unguarded(self, paths: Sequence[str], reason: str) -> None:
        """Add an `[[unguarded]]` entry with these paths and this reason to the end of the manifest."""
        self._append_table(
            "unguarded",
            [f"\n[[unguarded]]\nreason = {format_value(reason)}\npaths = {format_multiline_array(paths)}\n"],
        )

    def add_operator(self, op: str, keys: Mapping[str, Any]) -> None:
        """Add an `[ops.NAME]` table with these keys to the end of the manifest. Empty values are left out."""
        self._append_table("ops", [f"\n[ops.{format_key(op)}]\n{format_assignments(keys)}"])

    def add_table(
        self, op: str, kind: Kind, rows: Sequence[Params], settings: Mapping[str, Any], comment: str = ""
    ) -> None:
        """Add a correctness or perf table to an operator, with `rows` as its `cases` and `settings` as further keys."""
        trailing_comment = f"  # {comment}" if comment else ""
        body = f"{trailing_comment}\ncases = {format_multiline_array(rows)}\n{format_assignments(settings)}"
        # TOML cannot extend an inline `correctness`, so such an operator's new tables go under a name of their own.
        names = ("correctness", "explored") if kind == "correctness" else (kind,)
        self._append_table(f"ops.{op}", [f"\n[[ops.{format_key(op)}.{name}]]{body}" for name in names])

    def save(self) -> None:
        """Write the edited manifest, if anything has changed, in its original encoding and with its line endings."""
        added = self._added
        if not self._text:
            added = added.lstrip()
        elif not self._text.endswith("\n"):
            added = "\n" + added
        whole = self._text + added.replace("\n", self._newline)
        if self._original.startswith(BYTE_ORDER_MARK):
            whole = BYTE_ORDER_MARK + whole
        if whole == self._original:
            return
        # The file is appended to where that will do, so that a full disk cannot cost what was there.
        kept = self._original if whole.startswith(self._original) else ""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab" if kept else "wb") as manifest:
                manifest.write(whole.removeprefix(kept).encode(self._encoding))
        except OSError as error:
            raise UsageError(f"cannot write to {self._path}: {error.strerror}; add this:\n{self._added}") from None

    def _append_table(self, parent: str, alternatives: Sequence[str]) -> None:
        """Queue a TOML table for the end of the manifest, as the first of the texts `alternatives` that is valid there.

        Raise UsageError if none is, which means that the key `parent` is an inline table.
        """
        for table in alternatives:
            if is_valid_toml(f"{self._text}\n{self._added}{table}"):
                self._added += table
                return
        raise UsageError(f"{parent} is an inline table, which cannot be extended; add this:\n{alternatives[0]}")


def append_cases(project: Project, cases: Sequence[Case]) -> None:
    """Write cases that `explore` found to the manifest, in one correctness table for each operator and settings."""
    editor = ManifestEditor(project)
    tables = defaultdict(list)
    for case in cases:
        tables[case.operator.name, repr(_table_settings(case, project))].append(case)
    for (op, _), alike in tables.items():
        rows = [case.params for case in alike]
        editor.add_table(op, "correctness", rows, _table_settings(alike[0], project), "found by kernelgate explore")
    editor.save()


def _table_settings(case: Case, project: Project) -> dict[str, Any]:
    """Return the `devices`, `tier`, `requires` and `tf32` that a new table needs to reproduce a case's settings."""
    every_device = max((other.devices for other in project.cases), key=len)
    is_limited = case.devices != every_device or len(every_device) == 1
    requires: dict[str, Any] = {}
    for requirements in case.requires:
        requires |= {key: value for key, value in asdict(requirements).items() if value}
    return {
        "devices": case.devices if is_limited else None,
        "tier": case.tier if case.tier != "default" else None,
        "requires": requires,
        "tf32": case.tf32,
    }
