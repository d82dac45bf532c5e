"""Where `tensor_comprehensions` keeps `Options`."""

from tcsched.compat import Options

__all__ = ["Options"]


def __dir__() -> list[str]:
    return __all__
