"""A def as its callers see it. Only a question about its programs needs the parser."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from tcsched.expr.arith import Index
from tcsched.expr.types import ELEMENT_TYPES, DType

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.frontend.tc.model import Body
    from tcsched.frontend.tc.programs import Programs

Extents = tuple[Index, ...]


class Parameter(NamedTuple):
    """An input. If `is_size`, it is an integer scalar whose value shapes the program."""

    name: str
    dtype: DType
    rank: int
    is_size: bool


class Outline(TypedDict):
    """What a call must know of a def, in a form that JSON holds."""

    name: str
    parameters: list[tuple[str, str, int, bool]]
    results: list[str]
    reducers: dict[str, str]
    ranks: dict[str, int]
    sizes: list[str]


class Definition:
    """One def. `unreset` names the tensors whose first statement is a reduction without `!`."""

    def __init__(self, text: str, outline: Outline) -> None:
        self.text, self.outline, self.name = text, outline, outline["name"]
        self.parameters = tuple(
            Parameter(name, ELEMENT_TYPES[label], rank, is_size)
            for name, label, rank, is_size in outline["parameters"]
        )
        self.results, self.ranks = tuple(outline["results"]), outline["ranks"]
        self.reducers, self.unreset = tuple(outline["reducers"].items()), tuple(outline["reducers"])
        self.size_names = tuple(outline["sizes"])
        self._programs: Programs | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, (self.text, self.outline)

    @property
    def programs(self) -> Programs:
        if self._programs is None:
            from tcsched.frontend.tc.reading import read

            self._programs = read(self.text)[self.name].programs
        return self._programs

    @property
    def _body(self) -> Body:
        return self.programs.body

    def instantiate(
        self,
        shapes: Sequence[Sequence[Index]],
        *,
        strides: Mapping[str, Extents] = MappingProxyType({}),
        values: Mapping[str, int] = MappingProxyType({}),
        accumulate: bool = False,
        dynamic: Sequence[str] = (),
    ) -> Program:
        """The program for inputs of these shapes, which may come from `generalize`.

        `values` holds the `is_size` parameters. `strides` count elements, for any inputs and
        results that are not row-major. With `accumulate`, unreset results start from the
        caller's values. The sizes named in `dynamic` become variables if they can.
        """
        if dynamic and (general := self.generalize(shapes, values, dynamic)):
            shapes = [general[parameter.name] for parameter in self.parameters]
        return self.programs.instantiate(shapes, strides, values, accumulate)

    def generalize(
        self,
        shapes: Sequence[Sequence[Any]],
        values: Mapping[str, int],
        names: Sequence[str],
        warn: Callable[[str], None] = lambda message: None,
    ) -> Mapping[str, Extents] | None:
        """The shape of each tensor, with a variable for each of these sizes, once all is checked.

        It is None if the program with variables would not be right at these shapes.
        """
        return self.programs.generalize(shapes, values, names, warn)

    def sizes_of(
        self, shapes: Sequence[Sequence[int]], values: Mapping[str, int]
    ) -> dict[str, int]:
        """The value of each size in a call."""
        return self.programs.sizes_of(shapes, values)
