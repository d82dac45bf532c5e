"""Takes a text through the parser and the checks."""

from __future__ import annotations

from tcsched.lang.check import check
from tcsched.lang.definition import Definition, Outline
from tcsched.lang.intervals import Effort
from tcsched.lang.model import REDUCERS, Body
from tcsched.lang.parser import parse_text
from tcsched.lang.programs import Programs
from tcsched.lang.ranges import check_literal_sizes
from tcsched.lang.skipped import check_all_sizes
from tcsched.lang.source import Fault
from tcsched.lang.syntax import Name


def read(text: str) -> dict[str, Definition]:
    """The defs of a text that has been through `prepare`."""
    try:
        bodies, effort = check(parse_text(text)), Effort()
        for body in bodies:
            check_literal_sizes(body, effort)
            check_all_sizes(body)
    except Fault as fault:
        raise fault.in_source(text) from None
    definitions = {}
    for body in bodies:
        definition = definitions[body.name.text] = Definition(text, _outline(body))
        definition._programs = Programs(definition, body)
    return definitions


def _outline(body: Body) -> Outline:
    dims = [dim for tensor in body.inputs for dim in tensor.declared]
    return {
        "name": body.name.text,
        "parameters": [
            (tensor.name, tensor.dtype.label, tensor.rank, tensor.name in body.size_scalars)
            for tensor in body.inputs
        ],
        "results": list(body.results),
        "reducers": {
            statement.target: statement.operator
            for statement in body.statements
            if statement.first and statement.operator in REDUCERS and not statement.reset
        },
        "ranks": {name: tensor.rank for name, tensor in body.tensors.items()},
        "sizes": list(dict.fromkeys(dim.text for dim in dims if isinstance(dim, Name))),
    }
