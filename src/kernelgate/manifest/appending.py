"""Adds entries and cases to a manifest, and leaves what it has as it is."""

import codecs
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from ..errors import UsageError
from ..records.case import Case, Kind, Params
from .project import Project

_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class Appendix:
    """Gathers what is to be added. Nothing is written before `save`."""

    def __init__(self, project: Project) -> None:
        self._project, self._added = project, ""
        data = project.manifest.read_bytes() if project.manifest.exists() else b""
        self._encoding = _ENCODINGS.get(data[:2], "utf-8")
        self._original = data.decode(self._encoding)
        self._text = self._original.removeprefix("\ufeff")
        self._newline = "\r\n" if "\r\n" in self._text else "\n"

    def extend(self, key: str, values: Sequence[Any]) -> None:
        """Add to one of the lists at the top of the manifest those values that it lacks."""
        known = tomllib.loads(self._text).get(key)
        listed = known if isinstance(known, list) else [known]
        new = [value for value in values if value not in listed]
        if not new:
            return
        if known is None:
            lines = self._text.splitlines(keepends=True)
            at = int(self._text.startswith("#:schema"))
            is_before_a_table = "".join(lines[at:]).startswith(("[", "#"))
            entry = f"{key} = {_toml(new) if len(new) == 1 else _one_a_line(new)}\n"
            lines.insert(at, (f"{entry}\n" if is_before_a_table else entry).replace("\n", self._newline))
            self._text = "".join(lines)
            return
        import tomlkit  # few runs need it

        document: Any = tomlkit.parse(self._text)
        if not isinstance(known, list):
            document[key] = tomlkit.value(_toml([known]))
        is_of_tables = isinstance(document[key], tomlkit.items.AoT)
        for value in new:
            document[key].append(value if is_of_tables else tomlkit.value(_toml(value)))
        self._text = tomlkit.dumps(document)

    def remove_unguarded(self, paths: Collection[str], reason_begins: str) -> None:
        """Take paths out of the `[[unguarded]]` entries with such a reason. An entry that is left empty goes."""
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
        self._add("unguarded", [f"\n[[unguarded]]\nreason = {_toml(reason)}\npaths = {_one_a_line(paths)}\n"])

    def add_operator(self, op: str, keys: Mapping[str, Any]) -> None:
        self._add("ops", [f"\n[ops.{_key(op)}]\n{_lines(keys)}"])

    def add_table(
        self, op: str, kind: Kind, rows: Sequence[Params], settings: Mapping[str, Any], comment: str = ""
    ) -> None:
        body = f"{comment and f'  # {comment}'}\ncases = {_one_a_line(rows)}\n{_lines(settings)}"
        # TOML cannot extend an inline `correctness`, so such an operator's go under a name of their own.
        names = ("correctness", "explored") if kind == "correctness" else (kind,)
        self._add(f"ops.{op}", [f"\n[[ops.{_key(op)}.{name}]]{body}" for name in names])

    def save(self) -> None:
        path, added = self._project.manifest, self._added if self._text else self._added.lstrip()
        added = ("\n" if self._text and not self._text.endswith("\n") else "") + added
        whole = "\ufeff" * self._original.startswith("\ufeff") + self._text + added.replace("\n", self._newline)
        if whole == self._original:
            return
        # Appended where that will do, so that a full disk cannot cost what was there.
        kept = self._original if whole.startswith(self._original) else ""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if kept else "wb") as manifest:
                manifest.write(whole.removeprefix(kept).encode(self._encoding))
        except OSError as error:
            raise UsageError(f"cannot write to {path}: {error.strerror}; add this:\n{self._added}") from None

    def _add(self, parent: str, forms: Sequence[str]) -> None:
        if not (form := next((form for form in forms if _is_toml(f"{self._text}\n{self._added}{form}")), None)):
            raise UsageError(f"{parent} is an inline table, which cannot be extended; add this:\n{forms[0]}")
        self._added += form


def append_cases(project: Project, cases: Sequence[Case]) -> None:
    appendix, tables = Appendix(project), defaultdict(list)
    for case in cases:
        tables[case.operator.name, repr(_settings(case, project))].append(case)
    for (op, _), alike in tables.items():
        rows = [case.params for case in alike]
        appendix.add_table(op, "correctness", rows, _settings(alike[0], project), "found by kernelgate explore")
    appendix.save()


def _settings(case: Case, project: Project) -> dict[str, Any]:
    """Give the settings that a case has from the table that it was derived from."""
    every_device = max((each.devices for each in project.cases), key=len)
    needs = {key: value for each in case.requires for key, value in asdict(each).items() if value}
    return {
        "devices": case.devices if case.devices != every_device or len(every_device) == 1 else None,
        "tier": case.tier if case.tier != "default" else None,
        "requires": needs,
        "tf32": case.tf32,
    }


def _lines(keys: Mapping[str, Any]) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in keys.items() if value)


def _one_a_line(values: Sequence[Any]) -> str:
    return "[\n" + "".join(f"    {_toml(value)},\n" for value in values) + "]"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(each)}' for key, each in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name)


def _is_toml(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True
