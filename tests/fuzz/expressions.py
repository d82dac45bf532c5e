"""The type and the value of an expression, at every point of a grid of indices at once."""

from typing import NamedTuple

import numpy as np

from tests.builtin_truths import TRUTHS
from tests.fuzz import dtypes, functions, values, widths
from tests.fuzz.dtypes import FLOATS, INTEGERS, NUMPY, Refused, Type, Unclear
from tests.fuzz.tree import (
    ARITHMETIC,
    COMPARISONS,
    Apply,
    Extent,
    Name,
    Number,
    Read,
    names,
    reads_a_tensor,
    walk,
)
from tests.fuzz.values import Value


class OutOfRange(Exception):
    """The call raises IndexError."""


class Tensor(NamedTuple):
    """`is_open` says that it holds only a literal, so that its next statement sets its type.

    The other fields are those of `widths` and `refusals`. A sum's data may be wider than `dtype`.
    """

    dtype: str
    value: Value
    is_open: bool = False
    marks: frozenset | None = None
    has_quotient: bool = False
    skipped: dict | None = None

    @property
    def shape(self):
        return self.value.data.shape


class Scope:
    """`numbers` has the values of sizes and indices, and `declared` those types that are given.

    `real` is the type of the def's floats. `wide` is True where integer arithmetic has 64 bits,
    and None where it may have.
    """

    def __init__(self, tensors, numbers, declared, real="float", wide=False):
        self.tensors, self.numbers, self.declared = tensors, numbers, declared
        self.real, self.wide = real, wide

    def at(self, indices):
        return Scope(self.tensors, self.numbers | indices, self.declared, self.real, self.wide)

    def widened(self, wide):
        return Scope(self.tensors, self.numbers, self.declared, self.real, wide)

    def type(self, node):
        match node:
            case Number(float()):
                return Type(self.real, True)
            case Number(number):
                return Type("int32" if dtypes.fits(number, "int32") else "int64", True, number)
            case Apply("neg", (Number(int(number)),)):
                return self.type(Number(-number))
            case Name(name):
                return Type(self.declared.get(name, "int32"), True)
            case Extent():
                return Type("int32", True)
            case Read(name, subscripts):
                if self.tensors[name].is_open:
                    raise Unclear("a read of a tensor that has no type yet")
                if any(self.type(x).dtype not in INTEGERS for x in subscripts):
                    raise Unclear("a subscript that is no integer")
                return Type(dtypes.as_read(self.tensors[name].dtype))
        op, types = node.op, [self.type(arg) for arg in node.args]
        is_free = all(x.is_free for x in types)
        # A cast ends exact arithmetic, but a float made from its integer is still free.
        in_float = [
            x.is_free or (x.dtype not in FLOATS and not any(isinstance(y, Read) for y in walk(arg)))
            for x, arg in zip(types, node.args, strict=True)
        ]
        if op in NUMPY:
            if self.real == "double" and dtypes.as_read(op) == "float":
                raise Unclear("a narrower float in a def of doubles, which this does not follow")
            return Type(dtypes.as_read(op))
        if op in ("!", "&&", "||"):
            return Type("bool", is_free)
        if op == "?:":
            dtype = dtypes.common(types[1:])
            return Type(dtype, all(in_float[1:]) if dtype in FLOATS else is_free)
        if op in TRUTHS:
            is_double = any(x.dtype == "double" for x in types)
            return Type("double" if is_double else self.real, all(in_float))
        if op in (*ARITHMETIC, "neg"):
            types = [x._replace(dtype=dtypes.in_arithmetic(x.dtype)) for x in types]
        dtype = dtypes.common(types)
        if op in COMPARISONS:
            return Type("bool", is_free)
        return Type(dtype, all(in_float) if dtype in FLOATS else is_free)

    def integers(self, node):
        """The values of a subscript or a bound."""
        return self.widened(False).value(node).data

    def converted(self, node, dtype, active=True):
        own = self.type(node)
        value = self.value(node, active, dtype)
        is_done = own.dtype == dtype and not (own.is_free and dtype in INTEGERS)
        return (
            value if is_done or (own.dtype, dtype) == FLOATS[:2] else values.convert(value, dtype)
        )

    def value(self, node, active=True, beside=None):
        """Only the points in `active` count. A free float is a double `beside` a double."""
        match node:
            case Number(float(number)):
                dtype = "double" if beside == "double" else self.real
                return Value(values.nearest(number, dtype), 0.0, True)
            case Number(number):
                return Value(np.int64(number))
            case Name(name):
                return Value(np.asarray(self.numbers[name], np.int64))
            case Extent(name, dim):
                return Value(np.int64(self.tensors[name].shape[dim]))
            case Read(name, subscripts):
                return self._read(self.tensors[name], subscripts, active)
            case Apply(op, (operand,)) if op in NUMPY:
                return self._cast(node, op, operand, active)
            case Apply("!", (operand,)):
                test = self.value(operand, active)
                return Value(~test.data, test.slack)
            case Apply("&&" | "||" as op, (a, b)):
                test = self.value(a, active)
                goes_on = Value(test.data == (op == "&&"), test.slack)
                return values.choose(goes_on, self._branch(b, "bool", goes_on, active), test)
        return self._applied(node, active, beside)

    def _cast(self, node, dtype, operand, active):
        if widths.only_widens(self, node):
            value = self.value(operand, active)
            is_held = widths.all_fit(value.data, dtype)
            return values.convert(value, dtype) if is_held else value
        if dtype == "bool" and self.type(operand).dtype != "bool":
            return self.value(Apply("!=", (operand, Number(0))), active)
        if not widths.is_narrow(dtype):
            return self.converted(operand, dtype, active)
        return values.convert(self.widened(False).converted(operand, dtype, active), dtype)

    def _branch(self, node, dtype, test, active):
        try:
            return self.converted(node, dtype, active & (test.data | (test.slack > 0)))
        except OutOfRange:
            if np.any(test.slack):
                raise Unclear("rounding decides whether a subscript is used") from None
            raise

    def _applied(self, node, active, beside):
        op, args, own = node.op, node.args, self.type(node)
        dtype = dtypes.common(map(self.type, args)) if op in COMPARISONS else own.dtype
        if own.is_free and dtype in INTEGERS:
            dtype = "int64"
        elif own.is_free and own.dtype == "float" and beside == "double":
            dtype = "double"
        is_narrow_test = op in COMPARISONS and widths.bits(dtype) < 64
        if self.wide is not False and (is_narrow_test or widths.is_modular(self, node)):
            return self.widened(False)._applied(node, active, beside)
        marks = widths.operand_marks(self, node) if widths.is_narrow(dtype) else ()
        if not widths.is_narrow(dtype) or (self.wide is False and widths.SUM not in marks):
            return self._operated(node, dtype, active)
        found = self._operated(node, "int64", active)
        is_exact = self.wide or marks == {widths.SUM}
        if not is_exact or not (reads_a_tensor(node) or any(x[0] in "ik" for x in names(node))):
            operands = [] if op == "?:" else [self.value(arg, active) for arg in args]
            for value in (found, *operands):
                widths.require_fit(value.data, dtype)
        if op in COMPARISONS:
            return found
        if dtype == "uint32" and np.any(found.data < 0):
            raise Unclear("whether unsigned arithmetic of 64 bits is signed")
        return values.convert(found, dtype) if widths.all_fit(found.data, dtype) else found

    def _operated(self, node, dtype, active):
        op, args, own = node.op, node.args, self.type(node)
        if op == "?:":
            test = self.value(args[0], active)
            yes = self._branch(args[1], dtype, test, active)
            no = self._branch(args[2], dtype, Value(~test.data, test.slack), active)
            return values.choose(test, yes, no)
        operands = [self.converted(arg, dtype, active) for arg in args]
        if op in COMPARISONS:
            return values.compare(op, *operands)
        if op == "fma":
            product = values.operate("*", operands[:2], dtype)
            return values.operate("+", [product, operands[2]], dtype)
        if op not in values.OPERATIONS:
            return functions.call(op, operands, dtype)
        if own.is_free and op == "*" and dtype == "int64":
            a, b = (np.abs(x.data).max(initial=0) for x in operands)
            if int(a) * int(b) >= 2**60:
                raise Unclear("exact arithmetic past 64 bits")
        return values.operate(op, operands, dtype)

    def places(self, shape, subscripts, active):
        """The flat position that subscripts name, and 0 at the points that do not count."""
        flat = np.int64(0)
        for extent, subscript in zip(shape, subscripts, strict=True):
            value = self.widened(False).value(subscript, active)
            if np.any(active & (value.slack > 0)):
                raise Unclear("rounding decides a subscript")
            is_inside = (value.data >= 0) & (value.data < extent)
            if np.any(active & ~is_inside):
                raise OutOfRange
            flat = flat * extent + np.where(is_inside, value.data, 0).astype(np.int64)
        return flat

    def _read(self, tensor, subscripts, active):
        if len(subscripts) != len(tensor.shape):
            raise Refused("the wrong count of subscripts")
        places, (data, slack, has_signs) = (
            self.places(tensor.shape, subscripts, active),
            tensor.value,
        )
        if not data.size:
            return Value(np.zeros(np.shape(places), data.dtype))
        slack = np.broadcast_to(slack, data.shape).ravel()[places] if np.any(slack) else 0.0
        return Value(data.ravel()[places], slack, has_signs)
