"""Reads TOML files, and spells values as TOML."""

import codecs
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError

BYTE_ORDER_MARK = "\ufeff"
_LARGEST_FILE = 8 << 20
_UTF16_BY_MARK = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def declared_encoding(data: bytes) -> str:
    """Return the encoding of a TOML file: UTF-8, as TOML requires, unless a byte order mark declares UTF-16."""
    return _UTF16_BY_MARK.get(data[:2], "utf-8")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file. Raise UsageError, naming the file, if it is unreadable, too large or invalid."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{path}: larger than the limit of {_LARGEST_FILE >> 20} MiB")
        data = path.read_bytes()
        return tomllib.loads(data.decode(declared_encoding(data)).removeprefix(BYTE_ORDER_MARK))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


def is_valid_toml(text: str) -> bool:
    """Return whether a text parses as TOML."""
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def format_value(value: Any) -> str:
    """Spell a value as TOML on one line. A dict becomes an inline table."""
    if isinstance(value, dict):
        pairs = ", ".join(f"{format_key(key)} = {format_value(item)}" for key, item in value.items())
        return f"{{ {pairs} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)


def format_key(name: str) -> str:
    """Spell a name as a TOML key, in quotes if it needs them."""
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else format_value(name)


def format_multiline_array(values: Sequence[Any]) -> str:
    """Spell values as a TOML array with one on each line."""
    return "[\n" + "".join(f"    {format_value(value)},\n" for value in values) + "]"


def format_assignments(values: Mapping[str, Any]) -> str:
    """Spell a mapping as TOML lines of `key = value`, leaving out values that are empty, false or None."""
    return "".join(f"{key} = {format_value(value)}\n" for key, value in values.items() if value)
