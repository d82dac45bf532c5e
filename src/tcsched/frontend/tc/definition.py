"""A def as its callers see it. A call with a warm cache needs no more, and loads no parser."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from tcsched.expr.types import ELEMENT_TYPES, DType

if TYPE_CHECKING:
    from tcsched.frontend.tc.programs import Outline, Template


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
        self.unreset, self.size_names = tuple(outline["reducers"]), tuple(outline["sizes"])
        self._template = template

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, (self.text, self.outline)

    @property
    def template(self) -> Template:
        """What makes its programs. A def that comes from a stored outline is parsed here."""
        if self._template is None:
            self._template = read(self.text)[self.name].template
        return self._template
