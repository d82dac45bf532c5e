"""The limits on a source. docs/language.md lists them."""

from tcsched.expr.limits import MAX_AXES, MAX_ELEMENTS
from tcsched.frontend.tc.source import Diagnostic

# Later passes recurse with up to four Python frames for each level of an expression.
NESTING = 100
DEPTH = 140
CHAIN = 2000
STATEMENT_SIZE = 20_000
TOTAL_SIZE = 100_000
STATEMENTS = 1000
PARAMETERS = 256
RANK = INDICES = MAX_AXES
TOKEN = 400
EFFORT = 200_000  # operations evaluated at single points, for subscripts that are not monotone
ELEMENTS = MAX_ELEMENTS


def enforce(count: int, limit: int, what: str, at: int, fix: str = "") -> None:
    if count > limit:
        raise Diagnostic(f"too many {what}: the limit is {limit}{fix and '; '}{fix}", at)
