"""Lets a test of an inner layer write its IR with the builder's operators."""

from types import SimpleNamespace

from tcsched.expr import arith as constructors
from tcsched.frontend.builder.expressions import Handle
from tcsched.frontend.builder.statements import handle_of


def plain(value):
    """The IR behind handles, in tuples, lists and dicts too."""
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return dict(plain(list(value.items())))
    return value.node if isinstance(value, Handle) else value


def lifted(function):
    """A function of IR, as one that takes and gives handles."""
    return lambda *args, **options: handle_of(function(*plain(args), **plain(options)))


arith = SimpleNamespace(
    **{name: lifted(x) if callable(x) else handle_of(x) for name, x in vars(constructors).items()}
)
