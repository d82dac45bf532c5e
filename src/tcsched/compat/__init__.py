"""The names of the `tensor_comprehensions` package, so that its programs need only a new import."""

from __future__ import annotations

from typing import Any

from tcsched.compat.debug import GlobalDebugInit
from tcsched.compat.options import Options

__all__ = [
    "GlobalDebugInit",
    "Options",
    "autotuner_default_options",
    "small_size_autotuner_options",
]

# Settings for `op.autotune(*inputs, **settings)`.
autotuner_default_options: dict[str, Any] = {"generations": 5, "pop_size": 16}
small_size_autotuner_options: dict[str, Any] = {"generations": 1, "pop_size": 5}
