"""Which integer arithmetic wraps, as docs/language.md states it.

What an integer is made of is a set of marks: SUM for a sum of small integers, FULL for an operand
of 32 bits or more, and EITHER for one that is small or not according to the sizes.
"""

import numpy as np

from tests.fuzz.dtypes import FLOATS, INTEGERS, NUMPY, Unclear, fits
from tests.fuzz.tree import COMPARISONS, Apply, Name, Read, reads_a_tensor

SUM, FULL, EITHER = "sum", "full", "either"


def bits(dtype):
    return 8 * NUMPY[dtype].itemsize


def is_narrow(dtype):
    return dtype in INTEGERS and bits(dtype) < 64


def marks_of_type(dtype):
    return frozenset([FULL] if dtype in FLOATS or bits(dtype) >= 32 else [])


def only_widens(scope, cast):
    return cast.op == "int32" and not marks_of_type(scope.type(cast.args[0]).dtype)


def is_modular(scope, node):
    """Whether it is uint32 arithmetic on a cast to that type."""
    if not isinstance(node, Apply) or scope.type(node).dtype != "uint32":
        return False
    if node.op == "uint32" and not reads_a_tensor(node) and scope.wide is not False:
        raise Unclear("a cast that the sizes may make a constant")
    return node.op == "uint32" or any(is_modular(scope, x) for x in node.args)


def marks(scope, node):
    dtype = scope.type(node).dtype
    if dtype == "bool":
        return frozenset()
    match node:
        case Read(name) if scope.tensors[name].marks is not None:
            return scope.tensors[name].marks
        case Read():
            return marks_of_type(dtype)
        case Name(name) if name in scope.declared:
            return frozenset([EITHER])
        case Apply(op, (operand,)) if op in NUMPY:
            if only_widens(scope, node):
                return marks(scope, operand)
            return marks_of_type(op) if reads_a_tensor(operand) else frozenset([EITHER])
        case Apply(op, args) if is_narrow(dtype) or scope.type(node).is_free:
            found = frozenset().union(*[marks(scope, x) for x in args[op == "?:" :]])
            is_settled = op == "?:" and not reads_a_tensor(args[0])  # perhaps by the sizes
            return found - {FULL} | {EITHER} if is_settled and found else found
        case Apply():
            return frozenset([FULL])
    return frozenset()


def operand_marks(scope, node):
    if node.op in COMPARISONS:
        return marks(scope, node.args[0]) | marks(scope, node.args[1])
    return marks(scope, node)


def all_fit(data, dtype):
    data = np.asarray(data)
    return not data.size or (fits(data.min(), dtype) and fits(data.max(), dtype))


def require_fit(data, dtype):
    if not all_fit(data, dtype):
        raise Unclear("an overflow that the sizes may or may not prevent")


def after_statement(scope, statement, before, dtype):
    """The marks of the target, and those of the terms."""
    value, reducer = statement.value, statement.reducer
    terms = marks(scope, value)
    is_product = isinstance(value, Apply) and value.op == "*"
    if is_product and reducer == "+" and FULL not in terms:
        is_short = [scope.type(x).dtype not in ("bool", "int8", "uint8") for x in value.args]
        terms |= {EITHER} if all(is_short) else set()
    old = frozenset()
    if before is not None and "!" not in statement.assign:
        old = before.marks or old
    elif reducer not in ("", "+") and "!" not in statement.assign:
        old = frozenset([EITHER])  # it may start from the caller's values
    if not reducer and old - terms:  # unless it overwrites all
        old = old - {FULL} | {EITHER}
    own = {"+": {SUM} if FULL not in terms else set(), "*": {FULL}}.get(reducer, set())
    return old | terms | own if is_narrow(dtype) else None, terms
