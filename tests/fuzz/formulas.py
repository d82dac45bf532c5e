"""Random right sides."""

from tests.builtin_truths import ARITY
from tests.fuzz.draft import TYPES
from tests.fuzz.dtypes import FLOATS, INTEGERS
from tests.fuzz.tree import COMPARISONS, Number, apply, literal

INTEGER_LITERALS = [0, 1, 1, 2, 2, 3, 4, 7, 8, 10, -1, -2, -3, 255, 256, 2**31 - 1, 2**31, 2**40]
FLOAT_LITERALS = [0.0, 0.5, 0.5, 1.0, 2.0, 0.25, 1.5, -0.5, -1.0, 3.0, 0.1, 1e-05, 1e10]
INFIX = ["+"] * 6 + ["-"] * 3 + ["*"] * 6 + ["/", "/", "//", "%", "min", "max", "max"]
COMMON = ["exp", "tanh", "sqrt", "fmax", "fmin", "log", "fabs", "fma", "floor", "rsqrt", "pow"]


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
        free = self.axes.tangle(rng.choice([0, 0, 1, 2, 4]))
        if chance < 0.93:
            return free
        one, other = (literal(rng.choice(INTEGER_LITERALS + FLOAT_LITERALS)) for _ in range(2))
        free = rng.choice([free, free, one])
        free = apply(rng.choice(TYPES), free) if rng.random() < 0.4 else free
        return apply(rng.choice(INFIX), *rng.sample([free, other], 2))

    def condition(self, term=None):
        rng, chance = self.rng, self.rng.random()
        if chance < 0.2:
            return apply(rng.choice(["&&", "||"]), self.condition(term), self.condition())
        if chance < 0.27:
            return apply("!", self.condition(term))
        if chance < 0.33:
            return apply("bool", term or self.leaf())
        if term is None and chance < 0.65:
            left, right = (self.axes.tangle(rng.choice([0, 0, 1, 2])) for _ in range(2))
            return apply(rng.choice(COMPARISONS), left, rng.choice([right, Number(1)]))
        return apply(rng.choice(COMPARISONS), term or self.leaf(), self.leaf())

    def _around(self, term):
        rng, chance = self.rng, self.rng.random()
        if chance < 0.04:
            return apply(rng.choice([*INFIX, *COMPARISONS]), term, term)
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
            return apply(rng.choice(["/", "//", "%"]), term, self.leaf())
        name = rng.choice(rng.choice([COMMON, sorted(ARITY)]))
        if name in ("sqrt", "rsqrt", "log", "pow") and rng.random() < 0.6:
            term = apply("+", apply("abs", term), 0.5)
        return apply(name, term, *[self.leaf() for _ in range(ARITY[name] - 1)])
