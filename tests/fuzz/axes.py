"""Random ways for the indices of a statement to walk the dimensions of a tensor."""

import math

from tests.fuzz.dtypes import FLOATS
from tests.fuzz.tree import Name, Number, Read, apply, chain, literal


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
                index = apply("+", self.new(extent * step - reach), reach)
                found = [apply(rng.choice(["/", "//"]), index, size(step))]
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
            case "masked":  # subscripts that are out of range, under a test of their values
                self.new()
                number = apply(
                    "-", apply("int32", self.draft.fresh(self.pairs()[-1:], extent + 3)), 1
                )
                return [(number, [apply(">=", number, 0), apply("<", number, size(extent))])]
            case "tangled":
                self.new(None, rng.choice("iik"))
                number, last = self.tangle(rng.choice([1, 2, 3])), size(extent - 1)
                if rng.random() < 0.4:
                    return [(number, [apply(">=", number, 0), apply("<", number, size(extent))])]
                clamped = apply("max", apply("min", number, last), 0)
                found = [rng.choice([clamped, apply("%", number, size(extent))])]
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

    def tangle(self, depth):
        """Arithmetic on indices and sizes, of the kind that a compiler simplifies."""
        rng = self.draft.rng
        if not depth:
            known = [*self.planned] * 8 + [*self.draft.scope.numbers]
            return Name(rng.choice(known)) if known else Number(2)
        op = rng.choice([*"++--**/%%", "//", "min", "max", "abs", "neg"])
        inner = self.tangle(depth - 1)
        if op in ("abs", "neg"):
            return apply(op, inner)
        other = literal(rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 16, -1, -2, -3, 0]))
        if rng.random() < (0.15 if op in "*//%" else 0.5):
            other = self.tangle(rng.randrange(depth))
        return apply(op, *([other, inner] if rng.random() < 0.15 else [inner, other]))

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
