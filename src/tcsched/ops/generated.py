"""Keeps the operators that `einsum` and `tc.ops` write, up to a number of kernels in all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import index
from typing import Any
from weakref import WeakValueDictionary

from tcsched.op import Op, define, operator_of
from tcsched.runtime.arrays.tracing import is_compiling
from tcsched.support.lock import COMPILING

MOST_KERNELS = 512

_living = WeakValueDictionary[str, Op]()  # with those that only a caller still holds
_kept: dict[str, Op] = {}  # the one that last met new arguments is last
_memos: list[Any] = []


def operator_for(source: str) -> Op:
    """One `Op` for each text, so that all calls share its kernels and its tuned schedules."""
    with COMPILING:
        _kept.pop(source, None)
        op = _living[source] = _living.get(source) or define(source)
        _kept[source] = op
        _make_room()
    return op


def operator(name: str, inputs: Sequence[str], result: str, statements: Sequence[str]) -> Op:
    body = "".join(f"    {statement}\n" for statement in statements)
    return operator_for(f"def {name}({', '.join(inputs)}) -> ({result}) {{\n{body}}}\n")


def checked_once(choose: Callable[..., Op]) -> Callable[..., Op]:
    """Remembers which operator suits each set of arguments, for as long as it is kept.

    torch.compile runs `choose` instead of tracing it.
    """
    _memos.append(memo := lru_cache(maxsize=MOST_KERNELS, typed=True)(choose))

    def find(*arguments: Any) -> Op:
        if is_compiling():
            from tcsched.torch.constants import constant_op

            return constant_op(choose, *_constant(arguments))
        return memo(*arguments)

    return find


def _constant(value: Any) -> Any:
    """With the value of each symbolic size."""
    if isinstance(value, tuple | list):
        return tuple([_constant(item) for item in value])
    return index(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _make_room() -> None:
    """Drops the older half at once, since the memos must then be filled again."""
    sizes = {text: max(len(operator_of(op).kernels), 1) for text, op in _kept.items()}
    if (total := sum(sizes.values())) < MOST_KERNELS:
        return
    for text, size in sizes.items():
        # What it was tuned to may be in no database.
        if total > MOST_KERNELS // 2 and not operator_of(_kept[text]).tuned:
            del _kept[text]
            total -= size
    for memo in _memos:
        memo.cache_clear()
