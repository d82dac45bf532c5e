"""The limits on expressions and tensors."""

MAX_DEPTH, MAX_OPERATIONS = 200, 50_000
MAX_AXES = 32
MAX_ELEMENTS = 2**56  # so that byte offsets and trip counts stay well inside int64
