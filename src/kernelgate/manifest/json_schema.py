"""The manifest's JSON Schema, from the same types that validate it."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from .schema import Document


def render(devices: Sequence[str]) -> str:
    schema = msgspec.json.schema(Document)
    for table in schema["$defs"].values():
        if "devices" in table["properties"]:
            table["properties"]["devices"]["anyOf"][0]["items"] = {"enum": sorted(devices)}
    schema = _lenient(schema)
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


def _lenient(node: Any) -> Any:
    """Let one value stand for a list of one, and remove null, which TOML does not have."""
    if isinstance(node, list):
        return [_lenient(each) for each in node if each != {"type": "null"}]
    if not isinstance(node, dict):
        return node
    node = {key: _lenient(value) for key, value in node.items() if value is not None}
    return {"anyOf": [node, node["items"]]} if node.get("type") == "array" else node
