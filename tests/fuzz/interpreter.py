"""Runs the statements of the fuzzer's tree with NumPy. It follows the documents, not tcsched."""

import math

import numpy as np

from tests.fuzz import dtypes, folds, ranges, refusals, values, widths
from tests.fuzz.dtypes import FLOATS, NUMPY, Refused, Unclear
from tests.fuzz.expressions import Scope, Tensor
from tests.fuzz.tree import Name, Number, Read, walk
from tests.fuzz.values import Value


def run(scope: Scope, statement, result=None, given=None, most=math.inf):
    """The target as the statement leaves it, and the count of points. Nothing is changed.

    `result` is the target's declaration. `given(dtype, shape)` makes what `outputs=` holds.
    """
    statement = statement.expanded()
    left, reducer = statement.left, statement.reducer
    before = scope.tensors.get(left.tensor)
    is_declared = result is not None and result.dtype is not None
    dims = result.dims if is_declared and before is None else ()
    declared = [x if isinstance(x, int) else scope.numbers.get(x) for x in dims]
    dtype, is_open = _type(scope, statement, before, result.dtype if is_declared else None)
    has_quotient = refusals.check_quotients(scope, statement, dtype)
    has_quotient |= before is not None and before.has_quotient
    spans = ranges.infer(scope, statement, declared)
    reduced = sorted(spans.keys() - {x.name for x in left.args if isinstance(x, Name)})
    _check_form(statement, spans, reduced)
    extents = [stop - start for start, stop in spans.values()]
    if math.prod(max(extent, 1) for extent in extents) > most:
        raise Unclear("too many points")
    shape = before.shape if before else _shape(scope, statement, spans, declared)
    if math.prod(shape) > most:
        raise Unclear("too many elements")

    refusals.check_stencils(scope, statement, spans)

    def flat(array):
        return np.broadcast_to(array, extents).ravel()

    inner, active, working = scope.at(ranges.grid(spans)), all(extents), dtypes.as_read(dtype)
    if reducer.startswith("arg"):
        working = scope.type(statement.value).dtype
    is_whole = scope.type(statement.value).dtype in dtypes.INTEGERS
    if is_whole and not reducer and dtype in dtypes.SHORT_FLOATS:
        working = dtype  # an integer rounds once, not by way of a float
    places = flat(inner.places(shape, left.args, active))
    marks, of_terms = widths.after_statement(scope, statement, before, dtype)
    wide = widths.bits(working) == 64
    if not wide and reducer == "+" and is_whole and widths.FULL not in of_terms:
        wide = None if widths.EITHER in of_terms else True
    is_held_wide = marks is not None and widths.SUM in marks
    is_cut = not wide and scope.type(statement.value).is_free  # an index wraps as it is stored
    held = "int64" if is_held_wide else working
    value = inner.widened(wide).converted(statement.value, working if is_cut else held, active)
    terms, count = Value(flat(value.data), flat(value.slack)), math.prod(shape)
    if reducer.startswith("arg"):
        indices = flat(inner.numbers[reduced[0]])
        after = folds.position(reducer, folds.Groups(places, count), terms, indices)
    else:
        after = _start(statement, before, given, dtype, shape)
        if is_held_wide:
            after, terms = values.convert(after, held), values.convert(terms, held)
            if reducer in ("min", "max"):
                widths.require_fit(terms.data, dtype)
        if reducer:
            groups = folds.Groups(np.concatenate([np.arange(count), places]), count)
            terms = Value(*[np.concatenate([after[n], terms[n]]) for n in (0, 1)])
            after = folds.fold(reducer, groups, terms, held)
        else:
            after.data[places], after.slack[places] = terms[:2]
    after = values.convert(after, dtype) if dtype in dtypes.SHORT_FLOATS else after
    if is_held_wide and marks != {widths.SUM}:
        widths.require_fit(after.data, dtype)
    if is_held_wide and widths.all_fit(after.data, dtype):
        after = values.convert(after, dtype)
    slack = np.broadcast_to(after.slack, count).reshape(shape)
    skipped = refusals.skipped_after(statement, before, spans, shape, places)
    value = Value(after.data.reshape(shape), slack)
    return Tensor(dtype, value, is_open, marks, has_quotient, skipped), len(places)


def _type(scope, statement, before, declared):
    """The target's dtype, and whether the next statement may still change it."""
    value, reducer = scope.type(statement.value), statement.reducer
    if reducer.startswith("arg"):
        value = dtypes.Type("int64")
    elif reducer == "logsumexp":
        value = dtypes.Type(dtypes.as_float(value.dtype, scope.real))
    own = dtypes.in_arithmetic(value.dtype) if reducer in ("+", "*") else value.dtype
    is_literal = value.literal is not None or isinstance(statement.value, Number)
    if before is not None and before.is_open:
        if is_literal or not np.isin(before.value.data, (0, 1)).all():
            raise Unclear("a literal that the next statement's type may not hold")
        return own, False
    dtype = before.dtype if before else declared
    if dtype is None:
        return own, is_literal
    if reducer.startswith(("arg", "log")) and dtype != own:
        raise Unclear("the type in which this reducer works")
    if not dtypes.can_store(value, dtype):
        raise Refused("a store that narrows")
    if reducer in ("+", "*") and dtype not in FLOATS and dtypes.in_arithmetic(dtype) != dtype:
        raise Unclear("a sum into a narrow integer")
    return dtype, False


def _check_form(statement, spans, reduced):
    left, reducer = statement.left, statement.reducer
    if not reducer and (reduced or statement.is_scatter):
        raise Refused("'=' with a reduction index or a scatter")
    if reducer.startswith(("arg", "log")) and statement.is_scatter:
        raise Refused("this reducer cannot scatter")
    if reducer.startswith("arg") and (len(reduced) != 1 or len(set(spans[reduced[0]])) == 1):
        raise Refused("argmin and argmax need one reduction index that has values")
    if any(start < 0 for index, (start, _) in spans.items() if index not in reduced):
        raise (Unclear if statement.is_scatter else Refused)("a negative start on the left")
    reads = [x for part in (statement.value, *left.args) for x in walk(part) if isinstance(x, Read)]
    own = {read for read in reads if read.tensor == left.tensor}
    if own and (own != {left} or reduced or statement.is_scatter or "!" in statement.assign):
        raise Refused("a read of the target")


def _shape(scope, statement, spans, declared):
    subscripts = statement.left.args
    # A bare size, as in `T(N)`, makes a scatter too.
    if not statement.is_scatter and all(index.name in spans for index in subscripts):
        shape = tuple(spans[index.name][1] for index in subscripts)
        if any(x not in (None, y) for x, y in zip(declared, shape, strict=False)):
            raise Refused("a result that is not filled")
        return shape
    shape = list(declared or [None] * len(subscripts))
    for n, subscript in enumerate(subscripts):
        if shape[n] is None:
            if not ranges.is_affine(scope, subscript, spans.keys()):
                raise Refused("a scatter with no size")
            if any(start == stop for start, stop in spans.values()):
                raise Unclear("the size of an empty scatter")
            found = scope.at(ranges.grid(spans)).integers(subscript)
            if found.min() < 0:
                raise Refused("an affine subscript out of bounds")
            shape[n] = int(found.max()) + 1
    return tuple(shape)


def _start(statement, before, given, dtype, shape):
    """Flat copies of what the target holds when the statement begins."""
    continues = "!" not in statement.assign
    if continues and before is not None:
        start = values.convert(before.value, dtype) if before.is_open else before.value
    elif continues and statement.reducer and given is not None:
        start = values.held(given(dtype, shape))
    else:
        start = values.held(np.full(shape, folds.neutral(statement.reducer, dtype), NUMPY[dtype]))
    return Value(start.data.flatten(), np.broadcast_to(start.slack, shape).flatten())
