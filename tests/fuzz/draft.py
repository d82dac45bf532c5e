"""A def that is being written: its inputs with their data, and its statements, already run."""

import math
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tests.fuzz import interpreter, values
from tests.fuzz.dtypes import FLOATS, INTEGERS, NUMPY, Refused, Unclear
from tests.fuzz.expressions import OutOfRange, Scope, Tensor
from tests.fuzz.ranges import Unresolved
from tests.fuzz.tree import Declaration, Extent, Name, Number, Read, apply, literal

TYPES = [*NUMPY, *["float"] * 9, "double", "double", "int32", "int32", "int8", "uint8"]
SMALL = [
    0,
    1,
    1,
    1,
    2,
    2,
    2,
    3,
    3,
    3,
    3,
    4,
    4,
    4,
    5,
    5,
    5,
    6,
    7,
    7,
    8,
    8,
    9,
    11,
    13,
    15,
    16,
    17,
    33,
]
LARGE = [1, 2, 3, 4, 7, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 131, 257]
LARGE += [300, 512, 1031, 2100, 4099]
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-40, 1e-310, 3e38, -1e308, 65504.0, 2.0**31, -1e19]


class Draft:
    """`error` is "refused" or "index" once the last statement is one that must fail."""

    def __init__(self, rng, is_large):
        self.rng, self.numbers = rng, np.random.default_rng(rng.getrandbits(64))
        self.extents = LARGE if is_large else SMALL
        self.most = rng.choice([20_000, 100_000, 400_000]) if is_large else rng.choice([150, 1000])
        self.theme, self.has_outputs = rng.choice(TYPES), rng.random() < 0.4
        self.are_whole, self.are_special = rng.random() < 0.6, rng.random() < 0.2
        self.may_fail, self.error = rng.random() < 0.15, None
        real = "double" if self.theme == "double" and rng.random() < 0.7 else "float"
        self.scope, self.inputs, self.results, self.given = Scope({}, {}, {}, real), {}, {}, {}
        self.statements, self.points, self.unset = [], 0, []

    @contextmanager
    def attempt(self):
        """Forgets the inputs that were made for a statement, if that statement is dropped."""
        tables = self.inputs, self.scope.numbers, self.scope.declared, self.scope.tensors
        marks = [(table, dict(table)) for table in tables]
        count = len(self.statements)
        try:
            yield
        except (Refused, Unclear, OutOfRange):
            for table, before in marks if len(self.statements) == count else ():
                table.clear()
                table.update(before)

    def data(self, dtype, shape):
        numbers, kind = self.numbers, NUMPY[dtype].kind
        if dtype in FLOATS and not self.are_whole:
            array = numbers.standard_normal(shape) + self.rng.choice([0, 0, 3])
        else:
            array = numbers.integers(-4 * (kind not in "bu"), 2 if kind == "b" else 5, shape)
        array = np.array(array).astype(NUMPY[dtype])
        if kind in "iu":
            low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
            if not self.are_whole and self.rng.random() < 0.5:
                return np.asarray(numbers.integers(low, high, shape, array.dtype, endpoint=True))
        if self.are_special and kind != "b" and array.size:
            special = SPECIAL if dtype in FLOATS else [low, low + 1, high, high - 1, high // 2 + 1]
            for _ in range(self.rng.choice([1, 2, 5])):
                array.flat[self.rng.randrange(array.size)] = self.rng.choice(special)
        return array

    def dtype(self):
        return self.theme if self.rng.random() < 0.7 else self.rng.choice(TYPES)

    def declarable(self, dtype):
        """A def of doubles has no other float in its signature."""
        return "double" if dtype in FLOATS and self.scope.real == "double" else dtype

    def settle_floats(self):
        """Adds a parameter if the signature does not yet give floats the type that they had."""
        declared = [*(x for x, _ in self.inputs.values()), *self.results.values()]
        floats = {x.dtype for x in declared if x.dtype in FLOATS}
        if (floats == {"double"}) != (self.scope.real == "double"):
            array = np.zeros((), NUMPY[self.scope.real])
            self.inputs["unused"] = Declaration("unused", self.scope.real), array

    def _dim(self, extent):
        same = [x for x, n in self.scope.numbers.items() if n == extent and x[0] == "N"]
        if self.rng.random() < 0.1:
            return extent
        if same and self.rng.random() < 0.85:
            return self.rng.choice(same)
        name = f"N{len(self.scope.numbers)}"
        self.scope.numbers[name] = extent
        return name

    def new_input(self, shape, below=None):
        """Its name. With `below` it holds subscripts, and in a def that may fail a bad one."""
        rng, name = self.rng, f"X{len(self.inputs)}"
        if math.prod(shape) > self.most:
            raise Unclear("too many elements")
        stored = [min(n, 1) if rng.random() < 0.04 else n for n in shape]
        if below is None:
            dtype = self.dtype() if shape else rng.choice(["float", "float", "double", "half"])
            dtype = self.declarable(dtype)
            array = self.data(dtype, stored)
        else:
            dtype = rng.choice([*INTEGERS, "int32", "int64"])
            limits = np.iinfo(NUMPY[dtype])
            array = self.numbers.integers(0, max(min(below, limits.max), 1), stored, NUMPY[dtype])
            if self.may_fail and array.size:
                bad = [min(below, limits.max), limits.max, limits.min, -1 if limits.min else 0]
                array.flat[rng.randrange(array.size)] = rng.choice(bad)
        array = np.broadcast_to(array, shape)
        self.inputs[name] = Declaration(name, dtype, tuple(map(self._dim, shape))), array
        self.scope.tensors[name] = Tensor(dtype, values.held(array))
        return name

    def new_parameter(self, number, dtype="int32"):
        name = f"p{len(self.inputs)}"
        self.inputs[name] = Declaration(name, dtype), number
        self.scope.numbers[name], self.scope.declared[name] = number, dtype
        return Name(name)

    def size(self, number):
        """A size expression with this value."""
        rng, chance = self.rng, self.rng.random()
        known = [(Name(x), n) for x, n in self.scope.numbers.items() if x[0] == "N"]
        if chance < 0.15:
            tensors = self.scope.tensors.items()
            known = [(Extent(x, d), n) for x, t in tensors for d, n in enumerate(t.shape)]
        if chance > 0.93 and number >= 0:
            return self.new_parameter(number, rng.choice(["int32", "int32", "int64", "int16"]))
        if chance > 0.8 or not known:
            return literal(number)
        name, n = min(rng.sample(known, len(known)), key=lambda x: abs(x[1] - number))
        if n == number or abs(n - number) > 3:
            return name if n == number else literal(number)
        return apply("+" if n < number else "-", name, abs(n - number))

    def readable(self):
        """The tensors that a statement may read, with those of statements more than once."""
        tensors = self.scope.tensors
        return [x for x in tensors for _ in range(1 if x in self.inputs else 3)
                if not tensors[x].is_open]  # fmt: skip

    def add(self, statement, planned, result=None):
        """Runs a statement and keeps it. Indices that nothing settles get their `planned` ends."""
        name = statement.left.tensor
        is_new = name not in self.scope.tensors
        result, made = self.results.get(name, result), {}

        def given(dtype, shape):
            return made.setdefault(name, self.data(dtype, shape))

        while True:
            try:
                start = given if result and self.has_outputs else None
                tensor, points = interpreter.run(self.scope, statement, result, start, self.most)
                self.scope.tensors[name], self.points = tensor, self.points + points
            except Unresolved as error:
                index = min(error.args[0], key=lambda x: (x[0] != "k", x))
                more = (index, Number(0), self.size(planned[index]))
                statement = replace(statement, ranges=(*statement.ranges, more))
                continue
            except (Refused, OutOfRange) as error:
                if not self.may_fail or (isinstance(error, Refused) and self.rng.random() < 0.8):
                    raise
                self.error = "refused" if isinstance(error, Refused) else "index"
                result = result or Declaration(name)
            break
        if is_new and statement.reducer and "!" not in statement.assign and not made:
            self.unset.append(name)
        self.statements.append(statement)
        self.given |= made
        self.results |= {name: result} if result else {}

    def read(self, axes, exclude=None):
        """A read at some of the (index, extent) pairs, of a tensor that they fit or a new input."""
        rng, known = self.rng, [x for x in self.readable() if x != exclude]
        for name in rng.sample(known, min(len(known), 3)):
            shape = self.scope.tensors[name].shape
            fits = [[x for x, n in axes if 0 <= extent - n <= 2] for extent in shape]
            if all(fits):
                return Read(name, tuple(Name(rng.choice(each)) for each in fits))
        some = rng.sample(axes, min(len(axes), rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 5])))
        return self.fresh(some if rng.random() < 0.3 else sorted(some))

    def fresh(self, axes, below=None):
        name = self.new_input([extent for _, extent in axes], below)
        return Read(name, tuple(Name(index) for index, _ in axes))
