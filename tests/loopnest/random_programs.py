"""Random small programs, in TC text or with the builder, and inputs that make them exact."""

import math
import operator
from dataclasses import dataclass

import numpy as np

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.traverse import specialize
from tcsched.frontend.tc import parse
from tcsched.loopnest.nest import state_of
from tests import ir

TYPES = ["bool", "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "double"]
TYPES += ["int32", "float"] * 4
FLOATS = ("float", "double")
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 7, 7, 8, 8, 9, 11, 13, 17]
REDUCERS = {"+": tc.Sum, "*": tc.Product, "min": tc.Min, "max": tc.Max}
LARGE_SIZES = [1, 3, 4, 8, 17, 24, 33, 50, 64, 131, 300]
MAX_POINTS = 160
MAX_EXACT = 2**22  # sums and products of floats stay below this, so their order cannot matter


def _value(extent, sizes):
    return int(specialize(arith.add(ir.plain(extent)), ir.plain(sizes)))


def _infix(op, swapped=False):
    return lambda a, b: Text(f"({b} {op} {a})" if swapped else f"({a} {op} {b})")


class Text:
    """A TC expression that is written with the builder's operators."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text

    def __getitem__(self, subscripts):
        return Text(f"{self}({', '.join(map(str, subscripts))})")

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_infix, "+-*/%")
    __lt__, __gt__, __ge__, __and__ = map(_infix, ["<", ">", ">=", "&&"])
    __radd__, __rsub__ = _infix("+", True), _infix("-", True)

    where = staticmethod(lambda test, a, b: Text(f"({test} ? {a} : {b})"))
    cast = staticmethod(lambda dtype, value: Text(f"{dtype}({value})"))
    minimum = staticmethod(lambda a, b: Text(f"min({a}, {b})"))
    maximum = staticmethod(lambda a, b: Text(f"max({a}, {b})"))


@dataclass
class Array:
    """An input or a tensor. `bound` limits its magnitudes; subscripts lie below `limit`."""

    name: str
    dtype: str
    shape: tuple
    handle: object
    bound: float = 3
    limit: object = None


@dataclass
class Case:
    """An unscheduled nest, its text, and one or two calls: (sizes, inputs, starting outputs).

    `subscripts` names the inputs that gathers and scatters read.
    """

    nest: tc.LoopNest
    text: str
    calls: list
    subscripts: set


class _Writer:
    def __init__(self, rng, extents, max_points):
        self.rng, self.extents, self.max_points = rng, extents, max_points
        self.in_text = rng.random() < 0.55
        self.ops = Text if self.in_text else tc
        symbolic = not self.in_text and rng.random() < 0.6
        names = [tc.Var("M"), tc.Var("N")] if symbolic else []
        self.sizes = [{var: rng.choice(extents[:-3]) for var in names} for _ in range(1 + symbolic)]
        self.inputs, self.tensors, self.lines, self.results = [], [], [], {}

    def values(self, extent):
        return [_value(extent, sizes) for sizes in self.sizes]

    def most(self, extents):
        return math.prod(max(*self.values(extent), 1) for extent in extents)

    def at_least(self, extent, other):
        return min(self.values(extent - other)) >= 0

    def extent(self):
        if self.sizes[0] and self.rng.random() < 0.7:
            return self.rng.choice(list(self.sizes[0])) + self.rng.choice([0, 0, 1, 2])
        return self.rng.choice(self.extents)

    def new_input(self, shape, limit=None):
        name = f"X{len(self.inputs)}"
        dtype = self.rng.choice(TYPES if limit is None else ["int32", "int64", "uint8"])
        handle = Text(name) if self.in_text else tc.Buffer(name, dtype, shape)
        self.inputs.append(Array(name, dtype, tuple(shape), handle, limit=limit))
        return self.inputs[-1]

    def walk(self, extent, spatial, reduced, plain):
        """Adds axes that walk a dimension. Gives a function from their values to subscripts."""
        kinds = ["same"] * 6 + ["reduce"] * 3 + ["reverse", "stride", "repeat", "pad"]
        if self.at_least(extent, 1):
            kinds += ["gather", "clamp", "wrap", "fixed"]
        if self.at_least(extent, 2):
            kinds += ["stencil"] * 3 + ["window"] * 2
        kinds = ["same"] * 4 + ["reduce"] if plain else kinds
        kind, s, r = self.rng.choice(kinds), len(spatial), len(reduced)
        if kind == "reduce":
            reduced.append(extent)
            return kind, lambda i, k: [k[r]]
        if kind == "fixed":
            return kind, lambda i, k: [extent - 1]
        reach = self.rng.choice([1, 2])
        reduced += [reach + 1] if kind == "window" else []
        changed = {"stencil": extent - reach, "window": extent - reach, "stride": extent // 2}
        changed |= {"repeat": extent * 2, "gather": self.extent()}
        spatial.append(changed.get(kind, extent))
        ids = self.new_input([spatial[s]], extent).handle if kind == "gather" else None
        low, high = self.ops.maximum, self.ops.minimum
        return kind, {
            "same": lambda i, k: [i[s]],
            "reverse": lambda i, k: [extent - 1 - i[s]],
            "stride": lambda i, k: [i[s] * 2, i[s] * 2 + 1][:reach],
            "repeat": lambda i, k: [i[s] // 2],
            "pad": lambda i, k: [i[s] - 1, i[s] + 1][:reach],
            "gather": lambda i, k: [ids[(i[s],)]],
            "clamp": lambda i, k: [low(i[s] - 1, 0), high(i[s] + 1, extent - 1)],
            "wrap": lambda i, k: [(i[s] + 1) % extent],
            "stencil": lambda i, k: [i[s], i[s] + reach],
            "window": lambda i, k: [i[s] + k[r]],
        }[kind]

    def side_read(self, axes, exclude=None):
        """An earlier array whose dimensions some of the (index, extent) pairs fit, or an input."""
        rng, known = self.rng, [a for a in self.tensors * 3 + self.inputs if a is not exclude]
        for array in rng.sample(known, min(len(known), 3)):
            fits = [[i for i, n in axes if self.at_least(size, n)] for size in array.shape]
            if all(fits) and array.limit is None:
                return array, array.handle[tuple(map(rng.choice, fits))]
        some = rng.sample(axes, rng.randint(min(len(axes), 1), min(len(axes), 2)))
        array = self.new_input([extent for _, extent in some])
        return array, array.handle[tuple(index for index, _ in some)]

    def formula(self, reads, dtype, reducer, count):
        """The reads combined in `dtype`, and a bound on the result of `count` such terms."""
        rng, ops = self.rng, self.ops
        terms = []
        for array, read in reads:
            if array.dtype in FLOATS and dtype not in FLOATS:
                read = ops.cast("int32", read)
            elif dtype in FLOATS and (array.bound > 200 or array.dtype[0] == "u"):
                read = ops.cast("int8", ops.cast("int32", read))
                array = Array("", "int8", (), None, 128)
            terms.append((ops.cast(dtype, read), array.bound))
        value, bound = terms[0]
        for term, size in terms[1:]:
            combine = rng.choice([operator.add] * 3 + [operator.sub, operator.mul, ops.maximum])
            if combine is operator.mul and bound * size * count > MAX_EXACT / 64:
                combine = operator.add
            value = combine(value, term)
            bound = bound * size if combine is operator.mul else bound + size
        if reducer == "*" and dtype in FLOATS:
            value, bound = ops.where(value > 0, 1, -1), 1
        bound = math.inf if reducer == "*" and dtype not in FLOATS else bound
        return ops.cast(dtype, value), bound * (count if reducer == "+" else 1)

    def new_tensor(self):
        rng, ops = self.rng, self.ops
        name = "ABCDEF"[len(self.tensors)]
        while True:
            mark, spatial, reduced = len(self.inputs), [], []
            if self.tensors and rng.random() < 0.9:
                source = rng.choice(self.tensors + self.tensors[-1:] * 3)
            else:
                source = self.new_input([self.extent() for _ in range(rng.choice([1, 2, 2, 2, 3]))])
            plain = rng.random() < 0.35
            walks = [self.walk(extent, spatial, reduced, plain) for extent in source.shape]
            spatial += [self.extent()] if rng.random() < 0.6 - 0.25 * len(spatial) else []
            reduced += [self.extent()] if rng.random() < 0.1 else []
            if self.most(spatial + reduced) <= self.max_points:
                break
            del self.inputs[mark:]
        order = list(range(len(spatial)))
        order = rng.sample(order, len(order)) if rng.random() < 0.2 else order
        shape = tuple(spatial[n] for n in order)
        reducer = rng.choice(["+", "+", "+", "*", "min", "max"]) if reduced else None
        dtype = rng.choice(TYPES)
        if reducer in ("+", "*") and np.dtype(dtype).itemsize < 4:
            dtype = "int32"
        if reducer in ("min", "max") and dtype in FLOATS and 0 in self.values(math.prod(reduced)):
            dtype = "int16"  # an infinity would not stay exact
        made = Array(name, dtype, shape, Text(name))

        def body(*i):
            own, k = [i[order.index(n)] for n in range(len(order))], i[len(order) :]
            choices = [subscripts(own, k) for _, subscripts in walks]
            reads = []
            for end in range(max(map(len, choices), default=1)):
                point = tuple(choice[-end] for choice in choices)
                read = source.handle[point]
                for (kind, _), index, extent in zip(walks, point, source.shape, strict=True):
                    if kind == "pad":
                        inside = (index >= 0) & (index < extent)
                        read = ops.where(inside, read, ops.cast(source.dtype, 1))
                reads.append((source, read))
            axes = list(zip(i, (*shape, *reduced), strict=True))
            reads += [self.side_read(axes) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
            if axes and rng.random() < 0.2:
                reads.append((Array("", "int32", (), None, 40), rng.choice(i)))
            if self.in_text:  # TC refuses an index that has a range and no use
                used = "".join(str(read) for _, read in reads)
                reads += [(Array("", "int32", (), None, 40), x) for x in k if str(x) not in used]
            value, made.bound = self.formula(reads, dtype, reducer, self.most(reduced))
            return value

        if self.in_text:
            i, k = self.indices("i", shape), self.indices("k", reduced)
            starts = [rng.choice([0] * 7 + [min(1, extent)]) for extent in shape]
            starts = [0] * len(shape) if reducer in ("min", "max") else starts
            reset = "!" if reducer and (reducer != "+" or rng.random() < 0.85) else ""
            ranges = zip(i + k, starts + [0] * len(k), (*shape, *reduced), strict=True)
            self.write(made.handle[i], f"{reducer or ''}={reset}", body(*i, *k), ranges)
            made.bound += 3
        else:
            if reducer:
                made.handle = tc.Reduce(name, shape, REDUCERS[reducer], body, over=reduced)
            else:
                made.handle = tc.Compute(name, shape, body)
        self.tensors.append(made)

    def indices(self, letter, extents):
        return [Text(f"{letter}{n}") for n in range(len(extents))]

    def write(self, left, assign, value, ranges):
        line = f"{left} {assign} {value}"
        clauses = [f"{index} in {a}:{b}" for index, a, b in ranges if str(index) in line]
        self.lines.append(line + (" where " + ", ".join(clauses) if clauses else ""))

    def update(self):
        """A later statement on a tensor: in place, over a part of it, a fold, or a scatter."""
        rng, target = self.rng, self.rng.choice(self.tensors + self.tensors[-1:])
        kind = rng.choice(["in place", "in place", "overwrite", "fold", "fold", "scatter"])
        i = self.indices("i", target.shape)
        ranges = [(index, 0, extent) for index, extent in zip(i, target.shape, strict=True)]
        if ranges and target.shape[0] > 1 and rng.random() < 0.3:
            ranges[0] = rng.choice([(i[0], 1, target.shape[0]), (i[0], 0, target.shape[0] - 1)])
        reducer, count = None, 1
        if kind in ("fold", "scatter"):
            small = np.dtype(target.dtype).itemsize < 4
            reducer = rng.choice(["min", "max"] + ["+"] * 3 * (not small))
            count = rng.choice([1, 2, 3, 5])
            ranges += [(Text("k0"), 0, count)] if count > 1 or kind == "scatter" else []
        if kind == "scatter" and i and target.shape[0]:
            ids = self.new_input([count], target.shape[0]).handle[(Text("k0"),)]
            i[0] = rng.choice([ids, (i[0] + Text("k0")) % target.shape[0]])
            count *= target.shape[0]
        axes = [(index, stop) for index, _, stop in ranges]
        reads = [self.side_read(axes, exclude=target) for _ in range(rng.choice([1, 2]))]
        reads += [(target, target.handle[i])] if kind == "in place" else []
        value, bound = self.formula(reads, target.dtype, reducer, count)
        reset = "!" if reducer == "+" and rng.random() < 0.15 else ""
        self.write(target.handle[i], f"{reducer or ''}={reset}", value, ranges)
        target.bound += bound

    def nest(self):
        for _ in range(self.rng.choice([1, 2, 2, 3, 3, 4])):
            self.new_tensor()
            while self.in_text and self.rng.random() < 0.25:
                self.update()
        *others, last = self.tensors
        outputs = [tensor for tensor in others if self.rng.random() < 0.15] + [last]
        if not self.in_text:
            nest = tc.LoopNest([tensor.handle for tensor in outputs])
            return nest, str(nest)
        parameters = (f"{x.dtype}({','.join(map(str, x.shape))}) {x.name}" for x in self.inputs)
        head = f"def f({', '.join(parameters)}) -> ({', '.join(t.name for t in outputs)}) {{"
        text = "\n  ".join([head, *self.lines]) + "\n}"
        shapes = [array.shape for array in self.inputs]
        return tc.LoopNest(parse(text)["f"].template.instantiate(shapes, accumulate=True)), text


def draw_case(rng, extents=SIZES, max_points=MAX_POINTS):
    while True:
        writer = _Writer(rng, extents, max_points)
        nest, text = writer.nest()
        if all(t.bound < MAX_EXACT for t in writer.tensors if t.dtype in FLOATS):
            break
    numbers = np.random.default_rng(rng.getrandbits(32))
    limits = {array.name: array.limit for array in writer.inputs}

    def filled(buffer, sizes):
        shape = [_value(extent, sizes) for extent in buffer.shape]
        low, high = (-3 if buffer.dtype.kind in "if" else 0), (2 if buffer.dtype.kind == "b" else 4)
        if (limit := limits.get(buffer.name)) is not None:
            low, high = 0, _value(limit, sizes)
        return numbers.integers(low, high, shape).astype(buffer.dtype.numpy)

    program = state_of(nest).program
    calls = [
        (
            {var: ir.plain(sizes)[var] for var in program.sizes},
            [filled(buffer, sizes) for buffer in program.inputs],
            [filled(buffer, sizes) for buffer in program.outputs],
        )
        for sizes in writer.sizes
    ]
    return Case(nest, text, calls, {name for name, limit in limits.items() if limit is not None})
