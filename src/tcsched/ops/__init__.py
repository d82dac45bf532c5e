"""Ready operators. Each writes a def in TC for its arguments, and calls it like any other `Op`."""

from tcsched.ops.convolution import conv
from tcsched.ops.pooling import pool
from tcsched.ops.product import gemm
from tcsched.ops.ready import Binding

__all__ = ["Binding", "conv", "gemm", "pool"]


def __dir__() -> list[str]:
    return __all__
