"""The text of a source: cleaning it, filling in constants, and pointing at a place in it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from tcsched.errors import ArgumentError, SourceError, suggestion

MAX_CHARACTERS = 100_000
_CONTEXT = 100  # characters shown on each side of the caret
_BRACES = "with constants, real braces are written '{{' and '}}'"


class Diagnostic(Exception):
    """A mistake at an offset in the text. Whoever holds the text makes a public error of it."""

    def __init__(self, message: str, at: int) -> None:
        super().__init__(message)
        self.at = at

    def in_source(self, text: str) -> SourceError:
        return SourceError(*self._locate(text))

    def in_call(self, text: str) -> ArgumentError:
        return ArgumentError(self._locate(text)[0])

    def _locate(self, text: str) -> tuple[str, int, int]:
        before = text[: self.at].rpartition("\n")[2]
        after = text[self.at :].partition("\n")[0]
        line, column = text.count("\n", 0, self.at) + 1, len(before) + 1
        if len(before) > _CONTEXT:
            before = "..." + before[-_CONTEXT:]
        if len(after) > _CONTEXT:
            after = after[:_CONTEXT] + "..."
        shown = "".join(c if c == "\t" or c.isprintable() else "?" for c in before + after)
        margin = re.sub(r"[^\t]", " ", before)  # tabs stay, so the caret is right at any tab width
        return f"line {line}, column {column}: {self}\n    {shown}\n    {margin}^", line, column


def prepare(source: object, constants: object) -> str:
    """The text to parse."""
    if not isinstance(source, str):
        raise SourceError(f"the source must be a str, not {type(source).__name__}")
    _check_length(len(source))
    text = _clean(source)
    if constants is None:
        return text
    if not isinstance(constants, Mapping):
        raise SourceError(f"constants must be a mapping, not {type(constants).__name__}")
    for key in constants:
        if not isinstance(key, str):
            raise SourceError(f"the keys of constants must be strings, not {type(key).__name__}")
    try:
        return _clean(_fill(text, constants))
    except Diagnostic as fault:
        raise fault.in_source(text) from None


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise SourceError(f"too many characters in the source: the limit is {MAX_CHARACTERS}")


def _clean(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


class _Filler(Formatter):
    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(key, int) or not key:
            raise ValueError(f"a field needs a name; {_BRACES}")
        try:
            return kwargs[key]
        except KeyError:
            if not key.isidentifier():
                raise ValueError(_BRACES) from None
            raise ValueError(f"constants has no {key!r}{suggestion(key, kwargs)}") from None

    def format_field(self, value: Any, format_spec: str) -> Any:
        if re.search(r"\d{4}", format_spec):
            raise ValueError("a width or a precision has at most 3 digits")
        return format(value, format_spec)


def _fill(text: str, constants: Mapping[str, Any]) -> str:
    """`text.format_map(constants)`, one field at a time so that a fault has a place."""
    filler, pieces, at, length = _Filler(), [], 0, 0
    try:
        for literal, name, spec, conversion in filler.parse(text):
            at += len(literal) + literal.count("{") + literal.count("}")
            filled = ""
            if name is not None:
                head = "{" + name + (f"!{conversion}" if conversion else "")
                field = head + (f":{spec}" if text.startswith(":", at + len(head)) else "") + "}"
                filled = filler.vformat(field, (), constants)
                at += len(field)
            pieces += [literal, filled]
            length += len(literal) + len(filled)
            _check_length(length)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        brace = re.compile("[{}]").search(text, at)
        hint = f"; {_BRACES}" if re.search("'[{}]'(?! and)", str(error)) else ""
        raise Diagnostic(
            f"cannot fill in this field: {error}{hint}", brace.start() if brace else at
        ) from None
    return "".join(pieces)
