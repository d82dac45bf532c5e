"""The fuzzer's own syntax tree for TC. It shares nothing with the compiler's."""

from dataclasses import dataclass, replace

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
ARITHMETIC = ("+", "-", "*", "/", "//", "%")


@dataclass(frozen=True)
class Number:
    value: int | float


@dataclass(frozen=True)
class Name:
    """A size, an integer parameter, an index or a let name."""

    name: str


@dataclass(frozen=True)
class Extent:
    tensor: str
    dim: int


@dataclass(frozen=True)
class Read:
    """Its `args` are the subscripts."""

    tensor: str
    args: tuple


@dataclass(frozen=True)
class Apply:
    """`op` is an infix operator, "neg", "!", "?:", a function, or the type of a cast."""

    op: str
    args: tuple


@dataclass(frozen=True)
class Statement:
    """`ranges` holds (index, start, stop), `lets` holds (name, value) and `exists` holds reads."""

    left: Read
    assign: str
    value: object
    ranges: tuple = ()
    lets: tuple = ()
    exists: tuple = ()

    @property
    def reducer(self):
        return self.assign.partition("=")[0]

    @property
    def is_scatter(self):
        subscripts = self.left.args
        return len({x for x in subscripts if isinstance(x, Name)}) < len(subscripts)

    def expanded(self):
        """The same statement with no let names."""
        left, value, exists = self.left, self.value, self.exists
        for name, meaning in reversed(self.lets):
            left, value, *exists = (swap(x, Name(name), meaning) for x in (left, value, *exists))
        return replace(self, left=left, value=value, exists=tuple(exists), lets=())


@dataclass(frozen=True)
class Declaration:
    """A parameter or a result. `dims` holds names and integers; a bare result has no dtype."""

    name: str
    dtype: str | None = None
    dims: tuple = ()


@dataclass(frozen=True)
class Def:
    parameters: tuple
    results: tuple
    statements: tuple


def apply(op, *args):
    return Apply(op, tuple(Number(x) if isinstance(x, int | float) else x for x in args))


def literal(number):
    return Number(number) if number >= 0 else apply("neg", -number)


def chain(op, terms):
    return terms[0] if len(terms) == 1 else apply(op, chain(op, terms[:-1]), terms[-1])


def walk(node, into_reads=True):
    yield node
    if isinstance(node, Apply) or (into_reads and isinstance(node, Read)):
        for arg in node.args:
            yield from walk(arg, into_reads)


def names(node, into_reads=True):
    return {x.name for x in walk(node, into_reads) if isinstance(x, Name)}


def reads_a_tensor(node):
    return any(isinstance(x, Read) for x in walk(node))


def swap(node, old, new):
    if node == old:
        return new
    if isinstance(node, Apply | Read):
        return replace(node, args=tuple(swap(arg, old, new) for arg in node.args))
    return node
