"""tcsched: a tensor compiler. Write an operator in TC notation, and call it on arrays."""

from tcsched import math, testing
from tcsched.bounds.infer import infer_bounds
from tcsched.codegen.evaluator import SimpleIREvaluator
from tcsched.errors import ArgumentError, BackendError, Error, ScheduleError, SourceError
from tcsched.expr.builder import Compute, Max, Min, Product, Reduce, Sum
from tcsched.expr.functions import cast, equal, maximum, minimum, not_equal, where
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stmt import Block, For, Store
from tcsched.loopnest.flatten import flatten_indexes
from tcsched.loopnest.nest import LoopNest
from tcsched.loopnest.schedule import Schedule
from tcsched.op import Op, build, define
from tcsched.runtime.kernel import Kernel

__all__ = [
    "ArgumentError",
    "BackendError",
    "Block",
    "Buffer",
    "Compute",
    "Error",
    "For",
    "Kernel",
    "LoopNest",
    "Max",
    "Min",
    "Op",
    "Product",
    "Reduce",
    "Schedule",
    "ScheduleError",
    "SimpleIREvaluator",
    "SourceError",
    "Store",
    "Sum",
    "Var",
    "build",
    "cast",
    "define",
    "equal",
    "flatten_indexes",
    "infer_bounds",
    "math",
    "maximum",
    "minimum",
    "not_equal",
    "testing",
    "where",
]
