"""Random operators at real sizes, with their results from NumPy.

All data are whole numbers, small enough that no sum rounds or wraps. So every order of the loops
gives the same result, and one lost term of thousands shows.
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = {
    "half": "float16",
    "bfloat16": ml_dtypes.bfloat16,
    "float": "float32",
    "double": "float64",
}
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
TYPES, BYTES = {name: name for name in INTEGERS} | FLOATS, ["int8", "uint8"]
# The greatest of the whole numbers, from 0 up, that a type holds exactly.
EXACT = {"bool": 1, "half": 2**11, "bfloat16": 2**8, "float": 2**24, "double": 2**53}
MAX_POINTS, MAX_ELEMENTS, CHUNK = 16_000_000, 4_000_000, 1_000_000

# The left side, and the subscripts of each read. `y+r` is a window, and `@n` is a gather.
FORMS = {
    "product": ("m,n", "m,k", "k,n"),
    "batched product": ("b,m,n", "b,m,k", "b,k,n"),
    "matrix by vector": ("m", "m,k", "k"),
    "rows by rows": ("m", "m,k", "m,k"),
    "reduction": ("m", "m,k"),
    "reduction of planes": ("c", "c,y,x"),
    "total": ("", "m,k"),
    "pointwise": ("m,n", "m,n", "m,n"),
    "broadcast": ("c,y,x", "c,y,x", "c"),
    "copy": ("m,n", "m,n"),
    "convolution": ("o,y,x", "c,y+r,x+s", "o,c,r,s"),
    "filter": ("y,x", "y+r,x+s", "r,s"),
    "long filter": ("m", "m+k", "k"),
    "pooling": ("y,x", "y+r,x+s"),
    "pooling of planes": ("c,y,x", "c,y+r,x+s"),
    "gather": ("n,x", "@n,x", "n"),
    "scatter": ("@n,x", "n,x"),
}
FAVOURED = ["product", "product", "matrix by vector", "matrix by vector", "convolution"]
# The least and the greatest extent of each index.
EXTENTS = {"b": (2, 12), "c": (3, 48), "o": (4, 96), "r": (2, 5), "s": (2, 5)}
LONG = (100, 4000)


class Term(NamedTuple):
    """A formula of the reads `a` and `b`. It is at most `(3 * x) ** degree` if they are x."""

    text: str
    value: object
    degree: int = 1
    subtracts: bool = False


UNARY = [
    Term("{a}", lambda a: a),
    Term("{a}", lambda a: a),
    Term("{a} * {a}", lambda a: a * a, 2),
    Term("abs({a} - 7)", lambda a: abs(a - 7), subtracts=True),
    Term("{a} > 0", lambda a: (a > 0) * 1.0),
    Term("2 * {a} + 1", lambda a: 2 * a + 1),
]
BINARY = [
    *[Term("{a} * {b}", lambda a, b: a * b, 2)] * 6,
    *[Term("abs({a} - {b})", lambda a, b: abs(a - b), subtracts=True)] * 2,
    Term("({a} - {b}) * ({a} - {b})", lambda a, b: (a - b) ** 2, 2, subtracts=True),
    Term("{a} + {b}", lambda a, b: a + b),
    Term("min({a}, {b})", np.minimum),
    Term("{a} == {b}", lambda a, b: (a == b) * 1.0),
    Term("{a} > {b} ? {a} : 2 * {b}", lambda a, b: np.where(a > b, a, 2 * b)),
]
FOLDS = {"+": np.add, "max": np.maximum, "min": np.minimum}


@dataclass
class Case:
    text: str
    inputs: list
    dynamic: dict  # the value of each dynamic size
    expected: np.ndarray
    statements: int
    features: list


def draw_case(seed):
    return _Drawing(seed).case()


class _Drawing:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.data = np.random.default_rng(seed)
        self.form = rng.choice([*FORMS, *FAVOURED])
        self.left, *self.reads = (text.split(",") if text else [] for text in FORMS[self.form])
        for subscripts in self.reads:
            if rng.random() < 0.3:
                rng.shuffle(subscripts)
        self.spatial = [name.lstrip("@") for name in self.left]
        used = [x for read in self.reads for item in read for x in item.lstrip("@").split("+")]
        self.indices = list(dict.fromkeys(self.spatial + used))
        self.reducing = self.indices[len(self.spatial) :]
        self.is_scatter = self.left[:1] == ["@n"]
        self.has_window = "r" in self.indices
        self.stride = rng.choice([1, 1, 2, 2, 3, 4]) if self.has_window else 1
        self.padding = int(self.has_window and rng.random() < 0.3)
        self.rows = rng.choice([3, 50, 1000])  # of what is gathered from or scattered to
        self.extents = self._extents()
        self.term = rng.choice(UNARY if len(self.reads) == 1 else BINARY)
        self.types = self._types()
        self.reducer = None
        if self.reducing or self.is_scatter:
            single = len(self.reducing) == 1 and rng.random() < 0.15
            self.reducer = "argmax" if single else rng.choice(["+"] * 4 + ["max", "min"])
        if self.form.startswith("pooling") and rng.random() < 0.5:
            self.term, self.reducer = UNARY[0], "max"
        if self.is_scatter:
            self.reducer = "+"

    def _extents(self):
        rng, extents = self.rng, {}
        for name in self.indices:
            low, high = EXTENTS.get(name, LONG)
            extents[name] = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        if self.has_window and rng.random() < 0.7:
            extents["r"] = extents["s"] = rng.choice([max(self.stride, 2), 3])
        self.extents = extents
        while math.prod(extents.values()) > MAX_POINTS or self._largest() > MAX_ELEMENTS:
            (name,) = rng.choices(self.indices, [max(extents[x] - 5, 0) for x in self.indices])
            extents[name] = extents[name] * 3 // 4
        for name, extent in extents.items():
            if extent > 64 and rng.random() < 0.25:
                extents[name] -= extent % rng.choice([16, 64])
        return extents

    def _largest(self):
        return max(math.prod(map(self._dimension, item)) for item in (self.left, *self.reads))

    def _dimension(self, subscript):
        if subscript.startswith("@"):
            return self.rows
        first, _, tap = subscript.partition("+")
        if not tap:
            return self.extents[first]
        return self.stride * (self.extents[first] - 1) + self.extents[tap] - 2 * self.padding

    def _types(self):
        rng = self.rng
        while True:
            pool = rng.choice([BYTES, BYTES, list(FLOATS), ["float"], list(TYPES), list(TYPES)])
            types = [rng.choice(pool) for _ in self.reads]
            types = types if pool is BYTES or rng.random() < 0.3 else types[:1] * len(types)
            wraps = any(name in ("uint32", "uint64") for name in types)
            if not wraps or not (self.term.subtracts or len(set(types)) > 1):
                return types

    def _magnitude(self):
        """Of the data, so that the result is exact in the narrowest type that it might have."""
        rooms = [2**53 if "64" in x or x == "double" else 2**31 - 1 for x in self.types]
        room = 2**24 if set(self.types) & {"half", "bfloat16", "float"} else max(rooms)
        summed = self.indices[:1] if self.is_scatter else self.reducing
        terms = math.prod(self.extents[x] for x in summed) if self.reducer == "+" else 1
        return max(int((room / 4 / terms) ** (1 / self.term.degree) / 3), 1)

    def _array(self, shape, name, magnitude):
        greatest = min(EXACT.get(name) or np.iinfo(name).max, magnitude)
        least = 0 if name[0] in "ub" and name != "bfloat16" else -greatest
        least -= name == "int8" and greatest == 127
        return self.data.integers(least, greatest + 1, shape).astype(TYPES[name])

    def _read(self, tensor, subscripts):
        texts, tests = [], []
        for dim, item in enumerate(subscripts):
            first, _, tap = item.partition("+")
            text = f"I({item[1:]})" if item.startswith("@") else item
            if tap:
                text = f"{self.stride} * {first} + {tap}" + " - 1" * self.padding
                tests += [f"{text} >= 0 && {text} < {tensor}.{dim}"] * self.padding
            texts.append(text)
        read = f"{tensor}({', '.join(texts)})"
        return f"({' && '.join(tests)} ? {read} : 0)" if tests else read

    def _values(self, array, subscripts, grid, picks):
        """A read at every point of the grid."""
        places = []
        for item in subscripts:
            first, _, tap = item.partition("+")
            if tap:
                places.append(self.stride * grid[first] + grid[tap])
            else:
                places.append(picks[grid[item[1:]]] if item.startswith("@") else grid[item])
        return array[tuple(places)]

    def _result(self, arrays, picks):
        """Of the main statement, a few rows at a time."""
        arrays = [
            np.pad(array.astype("float64"), [(self.padding * ("+" in x),) * 2 for x in read])
            for array, read in zip(arrays, self.reads, strict=True)
        ]
        first, *others = (np.arange(self.extents[name]) for name in self.indices)
        count = math.prod(self.extents.values()) // CHUNK + 1 if self.spatial else 1
        folded, parts = tuple(range(len(self.spatial), len(self.indices))), []
        for rows in filter(len, np.array_split(first, count)):
            grid = dict(zip(self.indices, np.ix_(rows, *others), strict=True))
            pairs = zip(arrays, self.reads, strict=True)
            terms = self.term.value(*(self._values(*pair, grid, picks) for pair in pairs))
            if self.reducer == "argmax":
                terms = terms.argmax(-1)
            elif folded:
                terms = FOLDS[self.reducer].reduce(terms, folded)
            parts.append(terms)
        result = np.concatenate(parts) if self.spatial else parts[0]
        if self.is_scatter:
            result, terms = np.zeros((self.rows, *result.shape[1:])), result
            np.add.at(result, picks, terms)
        return np.asarray(result, "float64")

    def case(self):
        rng, magnitude = self.rng, self._magnitude()
        parameters, inputs, sizes = [], [], {}
        for tensor, name, read in zip("AB", self.types, self.reads, strict=False):
            dims = ["G" if "@" in x else x.replace("+", "").upper() * 2 for x in read]
            parameters.append(f"{name}({','.join(dims)}) {tensor}")
            inputs.append(self._array(list(map(self._dimension, read)), name, magnitude))
            sizes |= dict(zip(dims, inputs[-1].shape, strict=True))
        picks = None
        if self.form in ("gather", "scatter"):
            picks = (self.rows * self.data.random(self.extents["n"]) ** 3).astype("int32")
        expected = self._result(inputs, picks)
        if picks is not None:
            parameters.append("int32(NN) I")
            inputs.append(picks)
        features = [self.form, *self.types, f"{self.reducer or ''}="]
        lines, result = [self._statement()], "Y"
        if self.is_scatter:
            lines.insert(0, f"Y(g, x) = 0 where g in 0:{self.rows}, x in 0:XX")
        elif self.spatial and self.reducer != "argmax" and rng.random() < 0.35:
            name, line, result, expected = self._consumer(expected)
            features.append(name)
            lines.append(line)
        names = [name for name in sizes if name not in ("RR", "SS")]  # a filter's size is fixed
        dynamic = {x: sizes[x] for x in rng.choice([(), (), (), names, rng.sample(names, 1)])}
        features += ["dynamic sizes"] * bool(dynamic) + ["padding"] * self.padding
        body = "".join(f"    {line}\n" for line in lines)
        text = f"def f({', '.join(parameters)}) -> ({result}) {{\n{body}}}"
        return Case(text, inputs, dynamic, expected, len(lines), features)

    def _statement(self):
        pairs = zip("ab", self.reads, strict=False)
        term = self.term.text.format(**{x: self._read(x.upper(), read) for x, read in pairs})
        ranges = []
        if self.has_window and len(self.reads) == 1:
            ranges += [f"{tap} in 0:{self.extents[tap]}" for tap in "rs"]
        for dim, item in enumerate(self.reads[0] if self.padding else ()):
            first, _, tap = item.partition("+")
            if tap:
                end = f"(A.{dim} + 2 - {self.extents[tap]}) / {self.stride} + 1"
                ranges.append(f"{first} in 0:{end}")
        operator = "+=" if self.is_scatter else f"{self.reducer}=!" if self.reducer else "="
        where = f" where {', '.join(ranges)}" if ranges else ""
        return f"{self._read('Y', self.left)} {operator} {term}{where}"

    def _consumer(self, y):
        """A statement that may be fused with the first: its name, text, target and result."""
        here = f"Y({', '.join(self.left)})"
        below = here.replace(self.left[0], f"{self.left[0]} + 1", 1)
        z = here.replace("Y", "Z", 1)
        return self.rng.choice(
            [
                ("neighbours", f"{z} = max({here}, {below})", "Z", np.maximum(y[:-1], y[1:])),
                ("bytes out", f"{z} = uint8(min(max({here}, 0), 255))", "Z", y.clip(0, 255)),
                ("truths out", f"{z} = {here} > 5", "Z", (y > 5) * 1.0),
                ("rounding", f"{z} = bfloat16(float({here}))", "Z", _rounded(y)),
            ]
        )


def _rounded(values):
    return values.astype("float32").astype(ml_dtypes.bfloat16).astype("float64")
