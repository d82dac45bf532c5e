"""A def as its callers see it. Only a question about its programs loads the parser."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from tcsched.expr.arith import Index
from tcsched.expr.types import ELEMENT_TYPES, DType

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.frontend.tc.programs import Extents, Outline, Template


class Parameter(NamedTuple):
    """An input. If `is_size`, it is an integer scalar whose value shapes the program."""

    name: str
    dtype: DType
    rank: int
    is_size: bool


def read(text: str) -> dict[str, Definition]:
    """The defs of a text that has been through `prepare`, by name."""
    from tcsched.frontend.tc.programs import templates  # a warm cache does without the parser

    return {name: Definition(text, found.outline, found) for name, found in templates(text).items()}


class Definition:
    """One def. `unreset` names the tensors whose first statement is a reduction without `!`."""

    def __init__(self, text: str, outline: Outline, template: Template | None = None) -> None:
        self.text, self.outline, self.name = text, outline, outline["name"]
        self.parameters = tuple(
            Parameter(name, ELEMENT_TYPES[label], rank, is_size)
            for name, label, rank, is_size in outline["parameters"]
        )
        self.results, self.ranks = tuple(outline["results"]), outline["ranks"]
        self.reducers, self.unreset = tuple(outline["reducers"].items()), tuple(outline["reducers"])
        self.size_names = tuple(outline["sizes"])
        self._template = template

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, (self.text, self.outline)

    @property
    def template(self) -> Template:
        """The checked def. One that was made from a stored outline parses its text here."""
        if self._template is None:
            self._template = read(self.text)[self.name].template
        return self._template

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
        return self.template.instantiate(shapes, strides, values, accumulate)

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
        return self.template.generalize(shapes, values, names, warn)

    def sizes_of(
        self, shapes: Sequence[Sequence[int]], values: Mapping[str, int]
    ) -> dict[str, int]:
        """The value of each size in a call."""
        found = self.template.infer(tuple(map(tuple, shapes)), tuple(values.items()))
        return {name: int(value) for name, value in found.sizes.values.items()}
