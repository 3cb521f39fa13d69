"""Parses `--set KEY=VALUE[,VALUE]`, which gives grid axes on the command line."""

import tomllib
from collections.abc import Iterable
from typing import Any

from ..errors import UsageError
from .validation import ManifestError
from .values import normalise_value


def parse_overrides(settings: Iterable[str]) -> dict[str, list[Any]]:
    """Parse `--set KEY=VALUE[,VALUE]` arguments into a list of values for each key. Raise UsageError for a bad one."""
    overrides = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key.isidentifier() or not text:
            raise UsageError(f"--set: expected KEY=VALUE[,VALUE], got {setting!r}")
        if key == "device":
            raise UsageError("--set: choose the device with --device")
        if key in overrides:
            raise UsageError(f"--set: {key} is given twice; separate its values with commas")
        values = _parse_value(f"[{text}]")
        if not isinstance(values, list):  # bare words, which TOML would want quoted
            values = [_parse_value(part.strip()) for part in text.split(",")]
        if "" in values or not values:
            raise UsageError(f"--set: {setting!r} has an empty value")
        try:
            overrides[key] = [normalise_value(key, value, f"--set {key}") for value in values]
        except ManifestError as mistake:
            raise UsageError(str(mistake)) from None
    return overrides


def _parse_value(text: str) -> Any:
    """Parse a text as a TOML value, also accepting `True` and `False`. Return the text itself if it is not valid."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
