"""Generates the manifest's JSON Schema from the same types that validate it."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from .schema import Document


def render(devices: Sequence[str]) -> str:
    """Return the manifest's JSON Schema as text. `devices` are the kinds that a manifest may name."""
    schema = msgspec.json.schema(Document)
    for table in schema["$defs"].values():
        if "devices" in table["properties"]:
            table["properties"]["devices"]["anyOf"][0]["items"] = {"enum": sorted(devices)}
    schema = _adapt_to_toml(schema)
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


def _adapt_to_toml(node: Any) -> Any:
    """Return a JSON Schema node in which one value may stand for a list of one, and without null, which TOML lacks."""
    if isinstance(node, list):
        return [_adapt_to_toml(item) for item in node if item != {"type": "null"}]
    if not isinstance(node, dict):
        return node
    node = {key: _adapt_to_toml(value) for key, value in node.items() if value is not None}
    return {"anyOf": [node, node["items"]]} if node.get("type") == "array" else node
