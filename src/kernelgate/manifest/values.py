"""A case's values: their one canonical spelling, and the id made from them."""

import datetime
import hashlib
import json
import re
from typing import Any

from ..errors import suggest
from ..records.case import Params, is_dtype_key
from .validation import Mistake, child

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
_LONGEST_CALL_ID = 100


def canonical(name: str, value: Any, key: str) -> Any:
    """The value of the parameter `name`, found at `key`, as it is passed and stored."""
    _require_storable(value, key)
    if not is_dtype_key(name):
        return value
    spelled = str(value).strip().lower().removeprefix("torch.")
    spelled = _DTYPE_ALIASES.get(spelled, spelled)
    if spelled not in _DTYPES:
        raise Mistake(key, f"unknown dtype {value!r}; {suggest(spelled, _DTYPES)}")
    return spelled


def canonical_params(params: Params, key: str) -> Params:
    return {name: canonical(name, value, child(key, name)) for name, value in params.items()}


def case_id(op: str, params: Params, mode: str | None = None) -> str:
    """Make an id such as `softmax/cols:128/dtype:float32/rows:2048/forward`, whatever the order of the keys."""
    parts = [_word(op), *(f"{_word(name)}:{_word(params[name])}" for name in sorted(params))]
    return "/".join([*parts, mode] if mode else parts)


def call_id(op: str, params: Params, mode: str | None = None) -> str:
    """Make the id of a call that was found in a test. A long one keeps its first shape, its dtype and a digest."""
    whole = case_id(op, params)
    if len(whole) > _LONGEST_CALL_ID:
        first = next(name for name, value in params.items() if isinstance(value, list))
        kept = case_id(op, {name: params[name] for name in (first, "dtype")})
        whole = f"{kept}+{hashlib.sha256(whole.encode()).hexdigest()[:8]}"
    return f"{whole}/{mode}" if mode else whole


def _word(value: Any) -> str:
    exact = json.dumps(value, sort_keys=True)
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        text = f"[{'x'.join(map(str, value))}]"
        if len(text) <= 48:
            return text
    text = value if isinstance(value, str) else exact
    if _PLAIN.fullmatch(text):
        return text
    test = text.partition(".py::")[2] if isinstance(value, str) else ""
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", test or text).strip("-")[: 64 if test else 24]
    return f"{readable}+{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def _require_storable(value: Any, key: str) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _require_storable(item, key)
    elif isinstance(value, datetime.date | datetime.time):
        raise Mistake(key, f"expected a number, string, boolean or list, got the date or time {value}; quote it")
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise Mistake(key, f"expected a whole number that fits in 64 bits, got {value}")
