"""Normalises the values of a case's parameters, and makes the case's id from them."""

import datetime
import hashlib
import json
import re
from typing import Any

from ..errors import suggest
from ..records.case import Params, is_dtype_key
from .validation import ManifestError, child_key

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_DTYPE_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
    "long": "int64",
}
# What both a shell and pytest's -k take without quoting, less the id's own separators.
_PLAIN = re.compile(r"[A-Za-z0-9_.+-]{1,48}")
# The last parts of a dotted path, as many as leave room in a plain id part for a digest.
_END_OF_PATH = re.compile(r"(?<=\.)[\w.]{1,39}$", re.ASCII)
_LONGEST_CALL_ID = 100


def normalise_value(name: str, value: Any, key: str) -> Any:
    """Check a parameter's value, and return it as it is passed and stored: a dtype gets its one standard name.

    `key` is the value's place in the manifest, for error messages.
    """
    _require_storable(value, key)
    if not is_dtype_key(name):
        return value
    spelled = str(value).strip().lower().removeprefix("torch.")
    spelled = _DTYPE_ALIASES.get(spelled, spelled)
    if spelled not in _DTYPES:
        raise ManifestError(key, f"unknown dtype {value!r}; {suggest(spelled, _DTYPES)}")
    return spelled


def normalise_params(params: Params, key: str) -> Params:
    """Check all the parameters of one case, and return them with each dtype under its standard name."""
    return {name: normalise_value(name, value, child_key(key, name)) for name, value in params.items()}


def case_id(op: str, params: Params, mode: str | None = None) -> str:
    """Return an id such as `softmax/cols:128/dtype:float32/rows:2048/forward`, whatever the order of the keys."""
    parts = [
        _format_id_part(op),
        *(f"{_format_id_part(name)}:{_format_id_part(params[name])}" for name in sorted(params)),
    ]
    if mode:
        parts.append(mode)
    return "/".join(parts)


def call_id(op: str, params: Params, mode: str | None = None) -> str:
    """Return the case id for a call that was found in a test.

    A long id is cut to its first shape, dtype and a digest. An operator that is named by a long import path keeps the
    end of it, since a library's operators all begin alike.
    """
    if not _PLAIN.fullmatch(op) and (end := _END_OF_PATH.search(op)):
        op = f"{end[0]}+{_short_digest(op)}"
    whole = case_id(op, params)
    if len(whole) > _LONGEST_CALL_ID:
        first = next(name for name, value in params.items() if isinstance(value, list))
        kept = case_id(op, {name: params[name] for name in (first, "dtype")})
        whole = f"{kept}+{_short_digest(whole)}"
    return f"{whole}/{mode}" if mode else whole


def _format_id_part(value: Any) -> str:
    """Spell a name or a value for a case id. One that is long or not shell-safe is shortened, and gets a digest."""
    exact = json.dumps(value, sort_keys=True)
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        text = f"[{'x'.join(map(str, value))}]"
        if len(text) <= 48:
            return text
    text = value if isinstance(value, str) else exact
    if _PLAIN.fullmatch(text):
        return text
    # Of a pytest node id, the test's name says more than its file's path.
    test_name = text.partition(".py::")[2] if isinstance(value, str) else ""
    longest = 64 if test_name else 24
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", test_name or text).strip("-")[:longest]
    return f"{readable}+{_short_digest(exact)}"


def _short_digest(text: str) -> str:
    """Return eight hexadecimal digits that tell a text from others which are shortened alike."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _require_storable(value: Any, key: str) -> None:
    """Raise a manifest error if a value holds a date, a time or an integer over 64 bits, which cannot be stored."""
    if isinstance(value, dict):
        _require_storable(list(value.values()), key)
    elif isinstance(value, list):
        for item in value:
            _require_storable(item, key)
    elif isinstance(value, datetime.date | datetime.time):
        raise ManifestError(key, f"expected a number, string, boolean or list, got the date or time {value}; quote it")
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ManifestError(key, f"expected a whole number that fits in 64 bits, got {value}")
