"""A def as its callers see it. A call with a warm cache needs no more, and loads no parser."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tcsched.expr.types import DType

if TYPE_CHECKING:
    from tcsched.frontend.tc.programs import Template


class Parameter(NamedTuple):
    """An input. If `is_size`, it is an integer scalar whose value shapes the program."""

    name: str
    dtype: DType
    rank: int
    is_size: bool


@dataclass(eq=False, repr=False)
class Definition:
    """One def. The kernel cache stores all of it but the text, which is its key, and the template.

    `unreset` has the reducer of each tensor whose first statement is a reduction without `!`.
    """

    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[str, ...]
    ranks: dict[str, int]
    unreset: dict[str, str]
    size_names: tuple[str, ...]
    text: str = field(default="", compare=False)
    parsed: Template | None = field(default=None, compare=False)

    @property
    def template(self) -> Template:
        """What makes its programs. A def that comes from the cache is parsed here."""
        self.parsed = self.parsed or read(self.text)[self.name].template
        return self.parsed


def read(text: str) -> dict[str, Definition]:
    """The defs of a text that has been through `prepare`, by name."""
    from tcsched.frontend.tc.programs import templates  # a warm cache does without the parser

    found = {}
    for name, template in templates(text).items():
        body = template.body
        parameters = tuple(
            Parameter(x.name, x.dtype, x.rank, x.name in body.size_scalars) for x in body.inputs
        )
        ranks = {x.name: x.rank for x in body.tensors.values()}
        found[name] = Definition(
            name, parameters, body.results, ranks, body.unreset, body.size_names, text, template
        )
    return found
