"""`--set KEY=VALUE[,VALUE]`: grid axes given on the command line."""

import tomllib
from collections.abc import Iterable
from typing import Any

from ..errors import UsageError
from .validation import Mistake
from .values import canonical


def parse_overrides(settings: Iterable[str]) -> dict[str, list[Any]]:
    overrides = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key.isidentifier() or not text:
            raise UsageError(f"--set: expected KEY=VALUE[,VALUE], got {setting!r}")
        if key == "device":
            raise UsageError("--set: choose the device with --device")
        if key in overrides:
            raise UsageError(f"--set: {key} is given twice; separate its values with commas")
        values = _toml(f"[{text}]")
        if not isinstance(values, list):  # bare words, which TOML would want quoted
            values = [_toml(part.strip()) for part in text.split(",")]
        if "" in values or not values:
            raise UsageError(f"--set: {setting!r} has an empty value")
        try:
            overrides[key] = [canonical(key, value, f"--set {key}") for value in values]
        except Mistake as mistake:
            raise UsageError(str(mistake)) from None
    return overrides


def _toml(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
