"""Text to syntax trees, and the messages for syntax errors."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken

from tcsched.errors import suggestion
from tcsched.expr.types import ELEMENT_TYPES, DType
from tcsched.frontend.tc import limits, syntax
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.syntax import Apply, Chain, Declaration, Expression, Name, Number

_RESERVED = ("DEF", "WHERE", "IN", "EXISTS", "MIN", "MAX", "ELEM")
_STATES_PER_LEVEL = 30  # more than the parser stacks for one level of nesting

# Of all that could come next, a message names the first entry here that is possible.
_EXPECTED = (
    ({"FLOAT"}, "an expression"),
    ({"IN"}, "'in' or '='"),
    ({"REDUCE"}, "an assignment such as '=' or '+=!'"),
    ({"EXISTS"}, "an index, a let name or 'exists'"),
    ({"NAME", "RBRACE"}, "a statement or '}'"),
    ({"NAME", "INT"}, "a size"),
    ({"NAME"}, "a name"),
    ({"ELEM"}, "a type"),
    ({"RPAR"}, "')'"),
    ({"COLON"}, "':'"),
    ({"LPAR"}, "'('"),
    ({"LBRACE"}, "'{'"),
    ({"_ARROW"}, "'->'"),
    ({"INT"}, "the number of a dimension"),
    ({"DEF"}, "'def'"),
)
_HINTS = {
    ";": "; statements have no terminator",
    "[": "; subscripts are written A(i, j)",
    "&": "; write '&&'",
    "|": "; write '||'",
    "^": "; write pow(x, y)",
    "**": "; write pow(x, y)",
    "//": "; '//' is a division, and comments start with '#'",
    "{{": "; doubled braces need constants=",
    "<=>": "",
    "\xef\xbb\xbf": "; that is a byte order mark, so read the file as 'utf-8-sig'",
    "\ufeff": "; that is a byte order mark, which may only start a source",
}


def _name(token: Token) -> Name:
    name = Name(str(token), token.start_pos or 0)
    limits.enforce(len(token), limits.TOKEN, "characters in a name or a number", name.at)
    return name


def _element_type(token: Token) -> DType:
    text, at = _name(token)
    if text not in ELEMENT_TYPES:
        raise Diagnostic(f"{text!r} is not an element type{suggestion(text, ELEMENT_TYPES)}", at)
    return ELEMENT_TYPES[text]


def _depth(parts: Sequence[Expression], at: int) -> int:
    depth = 1 + max((part.depth for part in parts if isinstance(part, Apply | Chain)), default=0)
    limits.enforce(depth, limits.NESTING, "levels of nesting", at)
    return depth


def _apply(head: str | DType, args: Sequence[Expression], token: Token) -> Apply:
    at = _name(token).at
    return Apply(head, tuple(args), at, _depth(args, at))


class _Trees(Transformer[Token, Any]):
    """One method for each rule. They run during the parse, so nothing here recurses."""

    def _sequence(self, items: list[Any]) -> tuple[Any, ...]:
        return tuple(items)

    start = parameters = results = dims = statements = clauses = arguments = _sequence

    def definition(self, items: list[Any]) -> syntax.Def:
        return syntax.Def(_name(items[0]), *items[1:])

    def declaration(self, items: list[Any]) -> Declaration:
        return Declaration(_name(items[2]), _element_type(items[0]), items[1] or ())

    def untyped(self, items: list[Any]) -> Declaration:
        return Declaration(_name(items[0]), None, ())

    def statement(self, items: list[Any]) -> syntax.Assignment:
        target, left, operator, right, clauses = items
        return syntax.Assignment(_name(target), left or (), _name(operator), right, clauses or ())

    def range(self, items: list[Any]) -> syntax.Range:
        return syntax.Range(_name(items[0]), items[1], items[2])

    def let(self, items: list[Any]) -> syntax.LetClause:
        return syntax.LetClause(_name(items[0]), items[2])

    def exists(self, items: list[Any]) -> syntax.Exists:
        return syntax.Exists(self.apply(items))

    def select(self, items: list[Any]) -> Apply:
        return _apply("?", [items[0], *items[2:]], items[1])

    def chain(self, items: list[Any]) -> Chain:
        operands, at = tuple(items[::2]), items[0].at
        limits.enforce(len(operands), limits.CHAIN, "operands in a row", at)
        return Chain(operands, tuple(map(_name, items[1::2])), at, _depth(operands, at))

    def comparison(self, items: list[Any]) -> Chain:
        if len(items) > 3:
            raise Diagnostic("comparisons do not chain; join them with '&&'", items[3].start_pos)
        return self.chain(items)

    def prefix(self, items: list[Any]) -> Apply:
        return _apply(str(items[0]), items[1:], items[0])

    def apply(self, items: list[Any]) -> Apply:
        return _apply(str(items[0]), items[1], items[0])

    def cast(self, items: list[Any]) -> Apply:
        return _apply(_element_type(items[0]), items[1:], items[0])

    def name(self, items: list[Any]) -> Name:
        return _name(items[0])

    def integer(self, items: list[Any]) -> Number:
        text, at = _name(items[0])
        if int(text) >> 64:
            raise Diagnostic("this integer does not fit in 64 bits", at)
        return Number(int(text), at)

    def real(self, items: list[Any]) -> Number:
        text, at = _name(items[0])
        return Number(float(text), at)

    def extent(self, items: list[Any]) -> syntax.Extent:
        tensor = _name(items[0])
        return syntax.Extent(tensor, int(self.integer(items[1:]).value), tensor.at)


@cache
def _parser() -> Lark:
    return Lark.open(
        "grammar.lark", rel_to=__file__, parser="lalr", lexer="basic", transformer=_Trees()
    )


def _unexpected(text: str, at: int, found: str, possible: set[str]) -> str:
    expected = next(words for needed, words in _EXPECTED if needed <= possible)
    if not found:
        return f"expected {expected} but found the end of the source"
    for mark in _HINTS:  # the parser may stop in the middle of one
        if len(mark) > 1 and mark in text[max(at - len(mark) + 1, 0) : at + len(mark)]:
            found = mark
    hint = suggestion(found, ELEMENT_TYPES) if expected == "a type" else ""
    hint = hint or _HINTS.get(found, "")
    if not hint and not found.isascii():
        code = f"U+{ord(found[0]):04X} {unicodedata.name(found[0], '')}".rstrip()
        hint = f" ({code}); outside its comments, a source is ASCII"
    if not hint and "//" in text[:at].rpartition("\n")[2]:
        hint = _HINTS["//"]
    return f"expected {expected} but found {found!r}{hint}"


def _possible(error: UnexpectedCharacters | UnexpectedToken, at: int) -> set[str]:
    """The tokens that could have come. Finding them unwinds the parser's stack for each one."""
    parser: Any = error.interactive_parser
    levels = len(parser.parser_state.state_stack) // _STATES_PER_LEVEL
    limits.enforce(levels, limits.NESTING, "levels of nesting", at)
    return set(parser.accepts())


def parse_text(text: str) -> tuple[syntax.Def, ...]:
    try:
        defs: Any = _parser().parse(text)
    except UnexpectedCharacters as error:
        at = error.pos_in_stream or 0
        raise Diagnostic(_unexpected(text, at, text[at], _possible(error, at)), at) from None
    except UnexpectedToken as error:
        token = error.token
        at = (token.start_pos if token else token.end_pos) or 0
        possible = _possible(error, at)
        message = _unexpected(text, at, str(token)[: limits.TOKEN], possible)
        if token.type in _RESERVED and "NAME" in possible:
            message += ", which is a reserved word"
        raise Diagnostic(message, at) from None
    return tuple(defs)
