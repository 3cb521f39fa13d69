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
_TOML_NAMES = {str: "a string", bool: "true or false", int: "a number", float: "a number", list: "a list"}
_ACCEPTED: dict[type[types.Type], tuple[type, ...]] = {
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


class Mistake(Exception):
    """A fault at one key of the manifest. The loader adds the file's name."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)


def validate(raw: dict[str, Any], devices: Sequence[str]) -> Document:
    own_checks = raw["checks"] if isinstance(raw.get("checks"), dict) else {}
    choices = {"devices": devices, "checks": [*BUILT_IN_CHECKS, *own_checks]}
    return conformed(raw, Document, choices)


def conformed(raw: dict[str, Any], kind: type[T], choices: Choices) -> T:
    return msgspec.convert(_conform(raw, types.type_info(kind), "", choices), kind)


def child(key: str, name: str) -> str:
    spelled = name if re.fullmatch(r"[\w-]+", name) else repr(name)
    return f"{key}.{spelled}" if key else spelled


def _conform(value: Any, expected: types.Type, key: str, choices: Choices) -> Any:
    if isinstance(expected, types.AnyType):
        return value
    match _matching_alternative(value, expected, key):
        case types.StructType(fields=fields):
            return _conform_table(value, fields, key, choices)
        case types.DictType(value_type=entry):
            return {name: _conform(item, entry, child(key, name), choices) for name, item in value.items()}
        case types.ListType(item_type=entry, min_length=shortest):
            if not isinstance(value, list):
                return [_conform(value, entry, key, choices)]
            if shortest and not value:
                raise Mistake(key, "expected at least one entry, got an empty list")
            return [_conform(item, entry, f"{key}[{index}]", choices) for index, item in enumerate(value)]
        case types.Metadata(extra={"one of": kind}) if value not in choices[kind]:
            raise Mistake(key, f"unknown value {value!r}; {suggest(value, choices[kind])}")
        case types.LiteralType(values=values) if value not in values:
            raise Mistake(key, f"unknown value {value!r}; {suggest(value, map(str, values))}")
    return value


def _matching_alternative(value: Any, expected: types.Type, key: str) -> types.Type:
    alternatives = expected.types if isinstance(expected, types.UnionType) else (expected,)
    alternatives = tuple(option for option in alternatives if not isinstance(option, types.NoneType))
    for option in sorted(alternatives, key=lambda option: isinstance(option, types.ListType)):
        # One value stands for a list of one.
        if type(value) in _ACCEPTED[type(option)] or isinstance(option, types.ListType):
            return option
    wanted = dict.fromkeys(_TOML_NAMES.get(_ACCEPTED[type(option)][0], "a table") for option in alternatives)
    raise Mistake(key, f"expected {' or '.join(wanted)}, got {value!r:.80}")


def _conform_table(
    table: dict[str, Any], fields: tuple[types.Field, ...], key: str, choices: Choices
) -> dict[str, Any]:
    by_name = {field.encode_name: field for field in fields}
    for name in table:
        if name not in by_name:
            raise Mistake(child(key, name), f"unknown key; {suggest(name, by_name)}")
    for name, field in by_name.items():
        if field.required and name not in table:
            raise Mistake(child(key, name), "this key is required, and missing")
    return {name: _conform(value, by_name[name].type, child(key, name), choices) for name, value in table.items()}
