"""The refusals of a hidden integer division, and of a stencil over skipped elements."""

import numpy as np

from tests.fuzz import ranges
from tests.fuzz.dtypes import FLOATS, NUMPY, Refused, Unclear
from tests.fuzz.tree import Apply, Extent, Name, Read, names, reads_a_tensor, walk


def _has_quotient(scope, node):
    if isinstance(node, Read):
        return scope.tensors[node.tensor].has_quotient
    if not isinstance(node, Apply):
        return False
    found, dtype = sum(_has_quotient(scope, arg) for arg in node.args), scope.type(node).dtype
    if node.op in NUMPY or dtype == "bool":
        return False
    if dtype in FLOATS and found:
        raise Refused("an integer quotient that becomes a float")
    if found or node.op != "/" or dtype in FLOATS or reads_a_tensor(node):
        return bool(found)
    if any(isinstance(x, Name | Extent) for x in walk(node)):
        return True
    dividend, divisor = (int(scope.integers(arg)) for arg in node.args)
    return divisor == 0 or dividend % divisor != 0


def check_quotients(scope, statement, dtype):
    """Whether the statement stores an integer quotient, and no data with it."""
    if not _has_quotient(scope, statement.value) or statement.reducer.startswith("arg"):
        return False
    if dtype in FLOATS:
        raise Refused("an integer quotient that is stored as a float")
    reads = [x for x in walk(statement.value) if isinstance(x, Read)]
    return all(scope.tensors[read.tensor].has_quotient for read in reads)


def _reads(node, is_guarded=False):
    if isinstance(node, Read):
        yield node, is_guarded
    for n, arg in enumerate(node.args if isinstance(node, Read | Apply) else ()):
        is_branch = n > 0 and isinstance(node, Apply) and node.op in ("?:", "&&", "||")
        yield from _reads(arg, is_guarded or is_branch)


def _is_inferred(subscript, statement, indices):
    own, given = names(subscript) & indices, {x[0] for x in statement.ranges}
    left = own & set().union(*[names(x, into_reads=False) for x in statement.left.args])
    return bool(left - given) if left else bool(own) and not own & given


def check_stencils(scope, statement, spans):
    inner, indices = scope.at(ranges.grid(spans)), spans.keys()
    for read, is_guarded in (x for p in (statement.value, *statement.left.args) for x in _reads(p)):
        tensor = scope.tensors[read.tensor]
        for dim, gaps in (tensor.skipped or {}).items():
            subscript = read.args[dim]
            is_shifted = not isinstance(subscript, Name) and not reads_a_tensor(subscript)
            if not is_shifted or not _is_inferred(subscript, statement, indices):
                continue
            is_plain = all(ranges.is_affine(scope, x, indices) for x in read.args)
            if is_guarded or not is_plain or any(a == b for a, b in spans.values()) or gaps is None:
                raise Unclear("a read that may or may not meet skipped elements")
            if gaps.ravel()[inner.places(tensor.shape, read.args, True)].any():
                raise Refused("a shifted read of skipped elements")
            if not gaps.size or not gaps.any():
                raise Unclear("a read that meets skipped elements at other sizes")


def skipped_after(statement, before, spans, shape, places):
    """For each dimension with an inferred range, where it left gaps; None if that is unclear."""
    if before is not None and "!" not in statement.assign:
        left = {}
        for dim, gaps in (before.skipped or {}).items():
            left[dim] = None if gaps is None or statement.is_scatter else gaps.copy()
            if left[dim] is not None:
                left[dim].ravel()[places] = False
        return left
    found, given = {}, {x[0] for x in statement.ranges}
    for dim, index in enumerate(() if statement.is_scatter else statement.left.args):
        if index.name in spans.keys() - given and spans[index.name] != (0, shape[dim]):
            at, (start, stop) = np.indices(shape)[dim], spans[index.name]
            may_continue = statement.reducer and "!" not in statement.assign
            found[dim] = None if may_continue else (at < start) | (at >= stop)
    return found
