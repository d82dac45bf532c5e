"""What a subtree holds, remembered so that a step can skip the nests that it does not touch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tcsched.expr.nodes import Buffer, memo
from tcsched.expr.stage import Stage
from tcsched.expr.tree import Item, Leaf


class Summary(NamedTuple):
    """Loop names in the order of the text, the last leaf's stage for each name, and tensors."""

    loops: dict[str, None]
    stages: dict[str, Stage]
    written: dict[Buffer, None]
    read: dict[Buffer, None]


@memo
def summary(item: Item) -> Summary:
    if isinstance(item, Leaf):
        read = dict.fromkeys(load.buffer for load in item.reads)
        return Summary({}, {item.stage.name: item.stage}, {item.stage.target: None}, read)
    inner = summary_of(item.body)
    return inner._replace(loops={item.name: None} | inner.loops)


def summary_of(items: Iterable[Item]) -> Summary:
    total = Summary({}, {}, {}, {})
    for part in map(summary, items):
        total.loops.update(part.loops)
        total.stages.update(part.stages)
        total.written.update(part.written)
        total.read.update(part.read)
    return total


def holding(items: Iterable[Item], loop: str) -> list[Item]:
    return [item for item in items if loop in summary(item).loops]


def reading(items: Iterable[Item], buffer: Buffer) -> list[Item]:
    return [item for item in items if buffer in summary(item).read]


def writing(items: Iterable[Item], buffer: Buffer) -> list[Item]:
    return [item for item in items if buffer in summary(item).written]


def running(items: Iterable[Item], stage: str) -> list[Item]:
    return [item for item in items if stage in summary(item).stages]
