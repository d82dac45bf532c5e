"""The limits on a source. docs/language.md lists them."""

from tcsched.lang.source import Fault

# Later passes recurse with about four Python frames for each level of an expression.
NESTING = 100
DEPTH = 140
CHAIN = 2000
STATEMENT_SIZE = 20_000
TOTAL_SIZE = 100_000
STATEMENTS = 1000
PARAMETERS = 256
RANK = 32
INDICES = 32
TOKEN = 400
ELEMENTS = 2**56  # so that byte offsets and trip counts stay well inside int64


def enforce(count: int, limit: int, what: str, at: int) -> None:
    if count > limit:
        raise Fault(f"too many {what}: the limit is {limit}", at)
