"""Random right sides, and random ways for indices to walk the dimensions of a tensor."""

import math

from tests.fuzz.draft import TYPES, literal
from tests.fuzz.dtypes import FLOATS, INTEGERS
from tests.fuzz.functions import ARITY
from tests.fuzz.tree import COMPARISONS, Name, Number, Read, apply

INTEGER_LITERALS = [0, 1, 1, 2, 2, 3, 4, 7, 8, 10, -1, -2, -3, 255, 256, 2**31 - 1, 2**31, 2**40]
FLOAT_LITERALS = [0.0, 0.5, 0.5, 1.0, 2.0, 0.25, 1.5, -0.5, -1.0, 3.0, 0.1, 1e-05, 1e10]
INFIX = ["+"] * 6 + ["-"] * 3 + ["*"] * 6 + ["/", "/", "%", "min", "max", "max"]
COMMON = ["exp", "tanh", "sqrt", "fmax", "fmin", "log", "fabs", "fma", "floor", "rsqrt", "pow"]


class Axes:
    """The indices of a statement, with the ends that their ranges are meant to have."""

    def __init__(self, draft):
        self.draft, self.planned, self.ranges = draft, {}, []

    def new(self, extent=None, letter="i"):
        """Those named k are for reductions."""
        if extent is None:
            room = self.draft.most // math.prod(max(n, 1) for n in self.planned.values())
            extent = self.draft.rng.choice([n for n in self.draft.extents if n <= max(room, 1)])
        name = f"{letter}{len(self.planned)}"
        self.planned[name] = extent
        return Name(name)

    def pairs(self, letters="ik"):
        return [pair for pair in self.planned.items() if pair[0][0] in letters]

    def read(self, name, kinds):
        """One or two reads of a tensor, with a new index or two for each of its dimensions."""
        rng, shape = self.draft.rng, self.draft.scope.tensors[name].shape
        walks = [self.walk(extent, rng.choice(kinds) if extent else "same") for extent in shape]
        reads = []
        for n in range(max(map(len, walks), default=1)):
            chosen = [each[-n] for each in walks]
            tests = [test for _, some in chosen for test in some]
            reads.append(self._guarded(Read(name, tuple(x for x, _ in chosen)), tests))
        return reads

    def _guarded(self, read, tests):
        rng = self.draft.rng
        if not tests:
            return read
        fill = literal(rng.choice([0, 0, 0, 1, -2]))
        if self.draft.scope.tensors[read.tensor].dtype in FLOATS and rng.random() < 0.15:
            fill = apply("/", literal(-1.0), 0.0)
        form = rng.choice(["&&", "&&", "&&", "||", "nested"])
        if form == "nested":
            for test in tests:
                read = apply("?:", test, read, fill)
            return read
        if form == "||":
            opposite = {">=": "<", "<": ">=", "==": "!="}
            return apply(
                "?:", chain("||", [apply(opposite[x.op], *x.args) for x in tests]), fill, read
            )
        return apply("?:", chain("&&", tests), read, fill)

    def walk(self, extent, kind):
        """(subscript, the tests that keep it in bounds) for each read of this dimension."""
        rng, size = self.draft.rng, self.draft.size
        step, reach = rng.choice([2, 2, 3]), min(rng.choice([1, 2, 2, 4]), max(extent - 1, 0))
        match kind:
            case "same" | "reduce":
                found = [self.new(extent, "i" if kind == "same" else "k")]
            case "fixed":
                found = [rng.choice([Number(0), size(extent - 1)])]
            case "reverse":
                found = [apply("-", size(extent - 1), self.new(extent, rng.choice("iik")))]
            case "stride":
                even = apply("*", size(step), self.new(extent // step))
                found = [even, apply("+", even, 1)][: rng.choice([1, 2])]
            case "repeat":
                found = [apply("/", apply("+", self.new(extent * step - reach), reach), size(step))]
            case "stencil":
                index = self.new(extent - reach)
                found = [index, apply(rng.choice("++-"), index, reach)]
            case "wrap":
                index = self.new(rng.choice([extent, None]), rng.choice("iik"))
                found = [apply("%", apply(rng.choice("+-*"), index, step), size(extent))]
            case "clamp":
                index = self.new(extent)
                low = apply(
                    *rng.choice(
                        [("max", apply("-", index, 1), 0), ("abs", apply("-", index, reach))]
                    )
                )
                found = [low, apply("min", apply("+", index, reach), size(extent - 1))]
            case "fold":
                rows, columns = self.new(extent // step), self.new(step, rng.choice("ik"))
                found = [apply("+", apply("*", rows, step), columns)]
            case "gather":
                if not self.planned or rng.random() < 0.7:
                    self.new(None, rng.choice("iik"))
                found = [self.draft.fresh(self.pairs()[-rng.choice([1, 1, 2]) :], extent)]
            case "computed":
                self.new()
                number = apply("int32", self.draft.read(self.pairs()))
                found = [apply("%", number, size(extent))]
            case "window" | "padded":
                return [self._window(extent, reach, kind == "padded")]
            case "shifted":
                index = self.new(extent)
                before, after = apply("-", index, reach), apply("+", index, 1)
                return [
                    (before, [apply(">=", before, 0)]),
                    (after, [apply("<", after, size(extent))]),
                ]
        return [(subscript, []) for subscript in found]

    def _window(self, extent, reach, is_padded):
        rng, size = self.draft.rng, self.draft.size
        stride, gap = rng.choice([1, 1, 1, 2, 3]), rng.choice([1, 1, 1, 2])
        pad = rng.choice([reach // 2, reach, 1]) * is_padded
        gap = 1 if reach * gap >= extent else gap
        index = self.new((extent + 2 * pad - reach * gap - 1) // stride + 1)
        tap = self.new(reach + 1, "k")
        terms = [x if n == 1 else apply("*", size(n), x) for x, n in ((index, stride), (tap, gap))]
        place = apply(rng.choice("+++++-") if is_padded else "+", *terms)
        if not is_padded:
            return place, []
        if rng.random() < 0.2:
            self.ranges.append((tap.name, literal(-pad), size(reach + 1 - pad)))
        else:
            place = apply("-", place, size(pad))
        return place, [apply(">=", place, 0), apply("<", place, size(extent))]


def chain(op, terms):
    return terms[0] if len(terms) == 1 else apply(op, chain(op, terms[:-1]), terms[-1])


class Formula:
    """Right sides over `axes` that do not read `exclude`."""

    def __init__(self, axes, exclude=None):
        self.draft, self.rng, self.axes, self.exclude = axes.draft, axes.draft.rng, axes, exclude

    def over(self, terms, steps):
        """An expression that holds all of `terms`, and about `steps` more operations."""
        terms = list(terms) or [self.leaf()]
        for _ in range(steps):
            terms.append(self._around(terms.pop(self.rng.randrange(len(terms)))))
        while len(terms) > 1:
            self.rng.shuffle(terms)
            terms.append(apply(self.rng.choice(INFIX), terms.pop(), terms.pop()))
        return terms[0]

    def _free(self):
        rng, known = self.rng, [*self.axes.planned] * 3 + [*self.draft.scope.numbers]
        return Name(rng.choice(known)) if known else Number(2)

    def leaf(self):
        rng, chance = self.rng, self.rng.random()
        if chance < 0.55:
            return self.draft.read(self.axes.pairs(), self.exclude)
        if chance < 0.7:
            return literal(rng.choice(INTEGER_LITERALS))
        if chance < 0.82:
            return literal(rng.choice(FLOAT_LITERALS if self.draft.theme in FLOATS else [1, 2, 5]))
        if chance < 0.86:
            return self.draft.new_parameter(rng.choice([0, 1, 2, 3, 100]), rng.choice(INTEGERS))
        if chance < 0.93:
            return self._free()
        other = rng.choice([self._free(), literal(rng.choice(INTEGER_LITERALS + FLOAT_LITERALS))])
        return apply(rng.choice(INFIX), *rng.sample([self._free(), other], 2))

    def condition(self, term=None):
        rng, chance = self.rng, self.rng.random()
        if chance < 0.2:
            return apply(rng.choice(["&&", "||"]), self.condition(term), self.condition())
        if chance < 0.27:
            return apply("!", self.condition(term))
        if chance < 0.33:
            return apply("bool", term or self.leaf())
        if term is None and chance < 0.65:
            left = rng.choice([self._free(), apply(rng.choice("%+-/"), self._free(), 2)])
            return apply(rng.choice(COMPARISONS), left, rng.choice([self._free(), Number(1)]))
        return apply(rng.choice(COMPARISONS), term or self.leaf(), self.leaf())

    def _around(self, term):
        rng, chance = self.rng, self.rng.random()
        if chance < 0.45:
            return apply(rng.choice(INFIX), *rng.sample([term, self.leaf()], 2))
        if chance < 0.53:
            return apply(rng.choice(["neg", "abs"]), term)
        if chance < 0.63:
            return apply(rng.choice(TYPES), term)
        if chance < 0.75:
            test = self.condition(rng.choice([term, None]))
            return apply("?:", test, *rng.sample([term, self.leaf()], 2))
        if chance < 0.8:
            return self.condition(term)
        if self.draft.theme not in FLOATS and chance < 0.95:
            return apply(rng.choice("/%"), term, self.leaf())
        name = rng.choice(rng.choice([COMMON, sorted(ARITY)]))
        if name in ("sqrt", "rsqrt", "log", "pow") and rng.random() < 0.6:
            term = apply("+", apply("abs", term), 0.5)
        return apply(name, term, *[self.leaf() for _ in range(ARITY[name] - 1)])
