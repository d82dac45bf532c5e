"""The ways to combine the terms of a reduction. The IR names a reducer by its `op`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class Reducer:
    """How `Reduce` combines values: `Sum`, `Product`, `Max` or `Min`."""

    op: str  # the `Binary` operator that combines two terms; TC writes it before `=` or `=!`
    name: str  # in the builder, and in CUDA's device library
    neutral: float  # an infinity stands for that end of the type's range
    derivative: Literal["linear", "product", "extreme"]  # the rule in autodiff/reductions.py
    loses: str = ""  # if it picks one of its terms: how the others compare with that one
    position: str = ""  # and the TC operator that gives that term's index

    def __repr__(self) -> str:
        return f"tc.{self.name}"


Sum = Reducer("+", "Sum", 0, "linear")
Product = Reducer("*", "Product", 1, "product")
Min = Reducer("min", "Min", math.inf, "extreme", loses=">", position="argmin")
Max = Reducer("max", "Max", -math.inf, "extreme", loses="<", position="argmax")

REDUCERS = {x.op: x for x in (Sum, Product, Min, Max)}
# These pick a term, so the result is exact, and a term may be folded in twice.
IDEMPOTENT = frozenset(x.op for x in REDUCERS.values() if x.loses)
# These round floats, so the order of the terms shows; they wrap integers, and promote bools.
ARITHMETIC = REDUCERS.keys() - IDEMPOTENT
# The reducer under each of TC's operators that give an index.
POSITIONS = {x.position: x.op for x in REDUCERS.values() if x.position}
