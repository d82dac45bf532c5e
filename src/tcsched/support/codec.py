"""Writes plain data as JSON followed by bytes, and reads it back.

Plain data is None, numbers, strings, bytes, enums, and tuples, dicts and records (dataclasses and
named tuples) of those. The JSON is a table with one row for each distinct record, so shared
expressions are written once, and equal values have equal encodings:

    (Var("N"), b"\\x90", Var("N"))   ->   [{"Var":["N"]},{"bytes":[0,1]},[{"":0},{"":1},{"":0}]]
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import fields
from enum import Enum
from functools import cache
from numbers import Integral
from typing import Any


@cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in fields(kind) if field.compare]


def encode(value: object) -> bytes:
    """A dataclass's fields with `compare=False` are left out, so they must come last."""
    rows: dict[str, int] = {}
    references: dict[int, str] = {}
    tail = bytearray()

    def text(item: Any) -> str:
        if type(item) in (tuple, list):
            return f"[{','.join(map(text, item))}]"
        if item is None or isinstance(item, str | int | float):
            return json.dumps(item)
        if id(item) not in references:
            parts: Iterable[Any]
            if isinstance(item, bytes):
                parts = len(tail), len(item)
                tail.extend(item)
            elif isinstance(item, Enum):
                parts = [item.name]
            elif isinstance(item, tuple | dict):
                parts = item.items() if isinstance(item, dict) else item
            elif isinstance(item, Integral):  # NumPy's
                return str(int(item))
            else:
                parts = [getattr(item, name) for name in _field_names(item.__class__)]
            row = f'{{"{type(item).__name__}":[{",".join(map(text, parts))}]}}'
            references[id(item)] = f'{{"":{rows.setdefault(row, len(rows))}}}'
        return references[id(item)]

    root = text(value)
    return f"[{','.join([*rows, root])}]\0".encode() + tail


def decode(data: bytes, kinds: Iterable[type]) -> Any:
    """Makes no record but those of `kinds`, and tuples of all lists. ValueError if it cannot."""
    text, _, tail = data.partition(b"\0")
    makers: dict[str, Callable[..., Any]] = {
        kind.__name__: kind.__members__.__getitem__ if issubclass(kind, Enum) else kind
        for kind in kinds
    }
    makers["dict"] = lambda *items: dict(items)
    makers["bytes"] = lambda start, length: tail[start : start + length]
    rows: list[Any] = []

    def record(row: dict[str, Any]) -> Any:
        ((kind, parts),) = row.items()
        if not kind:
            return rows[parts]
        rows.append(makers[kind](*_frozen(parts)))
        return rows[-1]

    try:
        return _frozen(json.loads(text, object_hook=record)[-1])
    except (LookupError, TypeError) as error:
        raise ValueError(f"the data is damaged: {error!r}") from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) is list else value
