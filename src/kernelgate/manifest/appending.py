"""Adds cases to the end of a manifest, and leaves every byte that it has as it is."""

import codecs
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from ..errors import UsageError
from ..records.case import Case
from .project import Project

_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def append_cases(project: Project, cases: Sequence[Case]) -> None:
    data = project.manifest.read_bytes()
    encoding = _ENCODINGS.get(data[:2], "utf-8")
    text, added = data.decode(encoding).removeprefix("\ufeff"), ""
    tables = defaultdict(list)
    for case in cases:
        tables[case.operator.name, _settings(case, project)].append(f"    {_toml(case.params)},\n")
    for (op, settings), rows in tables.items():
        body = f"  # found by kernelgate explore\ncases = [\n{''.join(rows)}]\n{settings}"
        # TOML cannot extend an inline `correctness`, so such an operator's go under a name of their own.
        forms = [f"\n[[ops.{_key(op)}.{name}]]{body}" for name in ("correctness", "explored")]
        if not (table := next((form for form in forms if _is_toml(f"{text}\n{added}{form}")), None)):
            raise UsageError(f"--write: ops.{op} is an inline table, which cannot be extended; add this:\n{forms[0]}")
        added += table
    added = ("" if text.endswith("\n") else "\n") + added
    try:
        with project.manifest.open("ab") as manifest:
            manifest.write(added.replace("\n", "\r\n" if "\r\n" in text else "\n").encode(encoding))
    except OSError as error:
        raise UsageError(f"--write: cannot write to {project.manifest}: {error.strerror}; add this:\n{added}") from None


def _settings(case: Case, project: Project) -> str:
    """Write the settings that a case has from the table that it was derived from."""
    every_device = max((each.devices for each in project.cases), key=len)
    needs = {key: value for each in case.requires for key, value in asdict(each).items() if value}
    settings = {
        "devices": case.devices if case.devices != every_device or len(every_device) == 1 else None,
        "tier": case.tier if case.tier != "default" else None,
        "requires": needs,
        "tf32": case.tf32,
    }
    return "".join(f"{key} = {_toml(value)}\n" for key, value in settings.items() if value)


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
