"""The limits on expressions and tensors."""

from tcsched.expr.nodes import Expr

MAX_DEPTH, MAX_OPERATIONS = 200, 50_000
MAX_AXES = 32
MAX_ELEMENTS = 2**56  # so that byte offsets and trip counts stay well inside int64


def operations_in(root: Expr) -> int:
    """With a shared part counted at each use."""
    return root.bulk.operations
