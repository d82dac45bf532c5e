"""TC text to stages: the grammar, the checks and range inference."""

from __future__ import annotations

from collections.abc import Mapping

from tcsched.errors import SourceError, suggestion
from tcsched.frontend.tc.definition import Definition, Parameter, read
from tcsched.frontend.tc.source import prepare

__all__ = ["Definition", "Parameter", "choose", "parse", "read"]


def parse(source: str, constants: Mapping[str, object] | None = None) -> dict[str, Definition]:
    """The defs of a source, by name. Every fault that the text alone shows is a SourceError."""
    return read(prepare(source, constants))


def choose(definitions: Mapping[str, Definition], name: object, option: str = "name") -> Definition:
    """The def called `name`, or the only one if that is None. `option` is the caller's keyword."""
    if name is None and len(definitions) == 1:
        return next(iter(definitions.values()))
    known = ", ".join(map(repr, definitions))
    if not isinstance(name, str):
        raise SourceError(f"{option}= must name one of the source's defs: {known}")
    if name not in definitions:
        hint = suggestion(name, definitions)
        raise SourceError(f"the source has no def {name!r}, only {known}{hint}")
    return definitions[name]
