"""Checks parsed TOML against the schema, and words a mistake so that it can be mended without the docs.

msgspec's own messages leave out table names and the valid spellings, so its type information is walked first.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from ..errors import suggest
from ..records.case import BUILT_IN_CHECKS
from .schema import Document

T = TypeVar("T")
# The values that a key may take where they are not fixed, by the name that the schema gives them.
Choices = Mapping[str, Sequence[str]]
# How messages name each type.
_TOML_NAMES = {str: "a string", bool: "true or false", int: "a number", float: "a number", list: "a list"}
# For each type of the schema, the types of parsed TOML that fit it.
_PYTHON_TYPES: dict[type[types.Type], tuple[type, ...]] = {
    types.StrType: (str,),
    types.LiteralType: (str,),
    types.Metadata: (str,),
    types.BoolType: (bool,),
    types.IntType: (int,),
    types.FloatType: (int, float),
    types.ListType: (list,),
    types.DictType: (dict,),
    types.StructType: (dict,),
}


class ManifestError(Exception):
    """An error at one key of the manifest. The loader adds the file's name."""

    def __init__(self, key: str, problem: str) -> None:
        """Make the message from the key's dotted path, which may be empty, and what is wrong there."""
        super().__init__(f"{key}: {problem}" if key else problem)


def validate(raw: dict[str, Any], devices: Sequence[str]) -> Document:
    """Check a parsed manifest against the schema, and return it as a `Document`. `devices` are the kinds that exist."""
    own_checks = raw["checks"] if isinstance(raw.get("checks"), dict) else {}
    choices = {"devices": devices, "checks": [*BUILT_IN_CHECKS, *own_checks]}
    return convert_checked(raw, Document, choices)


def convert_checked(raw: dict[str, Any], record_type: type[T], choices: Choices) -> T:
    """Validate parsed TOML and return it as a `record_type`, or raise a manifest error that names the first bad key.

    `choices` gives the valid values that the schema does not fix, such as the names of devices and checks.
    """
    return msgspec.convert(_check_value(raw, types.type_info(record_type), "", choices), record_type)


def child_key(key: str, name: str) -> str:
    """Return the dotted path of a key within a table, such as `ops.softmax`, quoting a name that needs it."""
    spelled = name if re.fullmatch(r"[\w-]+", name) else repr(name)
    return f"{key}.{spelled}" if key else spelled


def _check_value(value: Any, expected: types.Type, key: str, choices: Choices) -> Any:
    """Check a TOML value against its type in the schema, recursively, and return it with single values as lists.

    A single value is wrapped only where the schema expects a list.
    """
    if isinstance(expected, types.AnyType):
        return value
    match _select_type(value, expected, key):
        case types.StructType(fields=fields):
            return _check_table(value, fields, key, choices)
        case types.DictType(value_type=entry):
            return {name: _check_value(item, entry, child_key(key, name), choices) for name, item in value.items()}
        case types.ListType(item_type=entry, min_length=shortest):
            if not isinstance(value, list):
                return [_check_value(value, entry, key, choices)]
            if shortest and not value:
                raise ManifestError(key, "expected at least one entry, got an empty list")
            return [_check_value(item, entry, f"{key}[{index}]", choices) for index, item in enumerate(value)]
        case types.Metadata(extra={"one of": kind}) if value not in choices[kind]:
            raise ManifestError(key, f"unknown value {value!r}; {suggest(value, choices[kind])}")
        case types.LiteralType(values=values) if value not in values:
            raise ManifestError(key, f"unknown value {value!r}; {suggest(value, map(str, values))}")
    return value


def _select_type(value: Any, expected: types.Type, key: str) -> types.Type:
    """Return the member of a union type, or the one type, that a TOML value fits.

    Raise a manifest error if none does.
    """
    alternatives = expected.types if isinstance(expected, types.UnionType) else (expected,)
    alternatives = tuple(option for option in alternatives if not isinstance(option, types.NoneType))
    # A list is tried last, since it accepts anything: one value stands for a list of one.
    for option in sorted(alternatives, key=lambda option: isinstance(option, types.ListType)):
        if type(value) in _PYTHON_TYPES[type(option)] or isinstance(option, types.ListType):
            return option
    wanted = dict.fromkeys(_TOML_NAMES.get(_PYTHON_TYPES[type(option)][0], "a table") for option in alternatives)
    raise ManifestError(key, f"expected {' or '.join(wanted)}, got {value!r:.80}")


def _check_table(table: dict[str, Any], fields: tuple[types.Field, ...], key: str, choices: Choices) -> dict[str, Any]:
    """Check that a TOML table has no unknown key and lacks no required one, and return it with its values checked."""
    by_name = {field.encode_name: field for field in fields}
    for name in table:
        if name not in by_name:
            raise ManifestError(child_key(key, name), f"unknown key; {suggest(name, by_name)}")
    for name, field in by_name.items():
        if field.required and name not in table:
            raise ManifestError(child_key(key, name), "this key is required, and missing")
    return {
        name: _check_value(value, by_name[name].type, child_key(key, name), choices) for name, value in table.items()
    }
