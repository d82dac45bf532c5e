"""Takes a text through the parser and the checks."""

from __future__ import annotations

from tcsched.expr.reducers import REDUCERS
from tcsched.frontend.tc.check import check
from tcsched.frontend.tc.definition import Definition, Outline
from tcsched.frontend.tc.intervals import Effort
from tcsched.frontend.tc.model import Body
from tcsched.frontend.tc.parser import parse_text
from tcsched.frontend.tc.programs import Programs
from tcsched.frontend.tc.ranges import check_literal_sizes
from tcsched.frontend.tc.skipped import check_all_sizes
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.syntax import Name


def read(text: str) -> dict[str, Definition]:
    """The defs of a text that has been through `prepare`."""
    try:
        bodies, effort = check(parse_text(text)), Effort()
        for body in bodies:
            check_literal_sizes(body, effort)
            check_all_sizes(body)
    except Diagnostic as fault:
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
