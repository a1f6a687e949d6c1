"""Stored records: checksummed JSON, and the structure of a pytree as JSON."""

import ast
import hashlib
import json
import math
from typing import Any

import jax
import numpy as np

VERSION = 3

Arrays = dict[str, np.ndarray]
Record = dict[str, Any]


class CheckpointError(ValueError):
    """The directory cannot be used for this call. Nothing in it was changed."""


def _compute_checksum(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def serialize_record(record: Record) -> bytes:
    stored = {"version": VERSION, "sha256": _compute_checksum(record), "run": record}
    return json.dumps(stored).encode()


def deserialize_record(text: bytes) -> tuple[int, Record] | None:
    """The format version and the record, or None if they are damaged."""
    try:
        stored = json.loads(text)
        version, record = stored["version"], stored["run"]
        if version > VERSION or (version >= 1 and stored["sha256"] == _compute_checksum(record)):
            return version, record
    except ValueError, KeyError, TypeError:
        pass
    return None


def write_fields(record: Any, stored_names: dict[str, str], prefix: str = "") -> Arrays:
    """The fields of `record` that are not None, under their `stored_names`."""
    values = {prefix + stored: getattr(record, name) for name, stored in stored_names.items()}
    return {name: np.asarray(x) for name, x in values.items() if x is not None}


def read_fields(saved: Arrays, stored_names: dict[str, str], prefix: str = "") -> dict[str, Any]:
    """The fields that `write_fields` saved."""
    keys = {name: prefix + stored for name, stored in stored_names.items()}
    return {name: saved[key][()] for name, key in keys.items() if key in saved}


def number_leaves(tree: Any, prefix: str = "") -> Arrays:
    """The leaves of `tree`, each under `prefix` and its index."""
    return {f"{prefix}{index}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return type(key) in (int, bool, str, bytes) or (type(key) is float and math.isfinite(key))


def encode_structure(tree: Any) -> Record:
    """The structure as JSON, with each leaf's index. Custom nodes become dicts of their fields."""
    root: Record = {}
    for index, (path, _) in enumerate(jax.tree.leaves_with_path(tree)):
        node = root
        for entry in path:
            is_list = isinstance(entry, jax.tree_util.SequenceKey)
            children = node.setdefault("list" if is_list else "dict", {})
            node = children.setdefault(jax.tree_util.keystr((entry,), simple=True), {})
            key = entry.key if isinstance(entry, jax.tree_util.DictKey) else ""
            key = key.item() if isinstance(key, np.generic) else key
            if not isinstance(key, str) and _is_literal(key):  # JSON's keys are strings
                node["key"] = repr(key)
        node["leaf"] = index
    return root


def decode_structure(node: Record, leaves: list[np.ndarray]) -> Any:
    if "leaf" in node:
        return leaves[node["leaf"]]
    if "list" in node:
        items = {int(index): decode_structure(x, leaves) for index, x in node["list"].items()}
        return [items.get(index) for index in range(max(items) + 1)]
    return {
        ast.literal_eval(child["key"]) if "key" in child else name: decode_structure(child, leaves)
        for name, child in node.get("dict", {}).items()
    }
