"""A kernel of the user's own, in the place of the generated ones."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched.codegen.cuda.abi import CudaModule, Launch
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Const
from tcsched.expr.tree import Tree
from tcsched.runtime.cuda.driver import Dim3, check_launch


@dataclass(frozen=True)
class Injection:
    """The `extern "C"` kernel `name` of `text`. It takes pointers to outputs and then to inputs.

    `grid` and `block` may be given as lists of one to three integers.
    """

    name: str
    text: str
    grid: Dim3
    block: Dim3

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ArgumentError(f"inject_kernel= must be a kernel's name, not {self.name!r}")
        if not isinstance(self.text, str) or re.search("[\0\ud800-\udfff]", self.text):
            raise ArgumentError("cuda_code= must be a string of CUDA C++")
        object.__setattr__(self, "grid", _dim3("grid", self.grid))
        object.__setattr__(self, "block", _dim3("block", self.block))
        check_launch(self.name, self.grid, self.block)

    def module(self, tree: Tree) -> CudaModule:
        x, y, z = map(Const, self.grid)
        names = tuple([buffer.name for buffer in tree.outputs + tree.inputs])
        launch = Launch(self.name, (x, y, z), self.block, 0, names, (), False)
        return CudaModule(self.text, (launch,), (), ())


def _dim3(name: str, value: Any) -> Dim3:
    if not (
        isinstance(value, list | tuple)
        and 1 <= len(value) <= 3
        and all(isinstance(n, int | np.integer) and type(n) is not bool and n > 0 for n in value)
    ):
        raise ArgumentError(f"{name}= must be a list of 1 to 3 positive integers, not {value!r}")
    x, y, z = (*map(int, value), 1, 1)[:3]
    return x, y, z
