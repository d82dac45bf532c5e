"""The names that an exported function can have."""

from __future__ import annotations

import ctypes
import ctypes.util
import re
from functools import cache
from typing import Any

from tcsched.errors import ArgumentError

_MAX_LENGTH = 200
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq
"""
# Macros and types of the compilers and the usual headers, which no library has as symbols.
_PREDEFINED = r"""
    main std linux unix errno assert offsetof alloca atexit complex imaginary noreturn unreachable
    va_(list|start|arg|end|copy) is(finite|normal) fpclassify signbit u(char|short|int|long)
    I NULL EOF FILE NAN INFINITY (U?INT|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)\w*_(MIN|MAX|C|WIDTH)
    \w*_t _\w* \w*__\w* (?i:tcsched)(_\w*)? TC_\w*
    cuda[A-Z]\w* CU[a-z_]\w* dim3 (thread|block)Idx (block|grid)Dim warpSize
    (u?(char|short|int|long|longlong)|float|double)[1-4] u?(ll)?(min|max) fdividef?
    (rsqrt|rcbrt|rhypot|r?norm([34]d)?|normcdf(inv)?|erfc?inv|erfcx|(sin|cos|sincos)pi)f?
"""


def checked_name(name: Any) -> str:
    """`name`, if a function can have it in C, C++ and CUDA alike."""
    if not isinstance(name, str):
        raise ArgumentError(f"name= must be a string, not {type(name).__name__}")
    if len(name) > _MAX_LENGTH:
        raise ArgumentError(f"the name of a C function may have at most {_MAX_LENGTH} characters")
    if not (name.isascii() and name.isidentifier()):
        reason = "it takes ASCII letters, digits and underscores, and no digit first"
    elif name in _KEYWORDS.split():
        reason = "that is a keyword of C or C++"
    elif any(re.fullmatch(pattern, name) for pattern in _PREDEFINED.split()):
        reason = "that name is reserved"
    elif hasattr(_c_library(), name):
        reason = "it would replace the C library's own"
    else:
        return name
    raise ArgumentError(f"a C function cannot be called {name!r}: {reason}; give it another name")


@cache
def _c_library() -> ctypes.CDLL:
    """A search of libm goes on into libc, which it depends on."""
    return ctypes.CDLL(ctypes.util.find_library("m"))
