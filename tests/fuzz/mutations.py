"""Random damage to TC text and to JSON. Most of it is mild, so that later stages are reached."""

import copy
import json
import re

from tcsched.expr.types import ELEMENT_TYPES
from tests.builtin_truths import ARITY

INTEGERS = [0, 1, 2, 3, 4, 5, 7, 8, 16, 33, -1, -2, 255, 1000, 65536, 10**6]
INTEGERS += [2**n + step for n in (31, 32, 56, 63, 64) for step in (-1, 0)] + [-(2**63), 10**300]
NUMBERS = [*map(str, INTEGERS), "0.0", "-0.0", ".5", "2.", "1e39", "1e999", "1e-999", "007", "1e"]
NUMBERS += ["0x10", "1_000", "1.0f", "(0.0 / 0)", "9" * 5000, "0." + "3" * 390, "1e" + "9" * 300]
CHARACTERS = "(){}[],.:;=!?<>+-*/%&|^~#@$\\\"'`_ \t\n\r\f\v\0\x1b\x7f09aeZ"
CHARACTERS += "\x85\xa0é²ß\u0301\u0663\u200b\u2028\u202e\u2212\u3000\ufeff\uff11\U0001f600"
CHARACTERS += "\ud800\udfff\U0010ffff"
REDUCTIONS = ["+=", "*=", "min=", "max=", "argmin=", "argmax=", "logsumexp="]
FAMILIES = [
    ["=", *REDUCTIONS[:4], *[f"{name}!" for name in REDUCTIONS]],
    ["+", "-", "*", "/", "%"],
    ["<", "<=", ">", ">=", "==", "!="],
    ["&&", "||"],
    list(ELEMENT_TYPES),
    [*(name for name in ARITY if ARITY[name] == 1), "abs"],
    [*(name for name in ARITY if ARITY[name] == 2), "min", "max"],
    ["def", "where", "in", "exists", "->"],
]
TOKEN = re.compile(r"\w*[+*]?=!|(?:min|max|[<>=!+*])=|->|&&|\|\||\d+\.\d*(?:e-?\d+)?|\w+|\S")
# A capital stands for the expression that is wrapped, and the other fields for operands nearby.
FORMS = [
    *["({E} + {a})", "({a} - {E})", "({E} * {a})", "({E} / {a})", "({E} % {a})", "({a} / {E})"],
    *["-{E}", "abs({E})", "min({E}, {a})", "max({a}, {E})", "{type}({E})", "({E} * {E})"],
    *["({a} < {b} ? {E} : {b})", "({a} == {b} || {E} > {a} ? {a} : {E})", "int({function}({E}))"],
    *["(({E} + {a}) / 2)", "(({E} + {a}) % 3)", "({E} / 2 + {E} % 2)", "({E} >= {a})"],
]
CLAUSES = ["{name} in {a}:{b}", "{name} in 0:{a}", "{name} = {a}", "exists {E}"]
REPEATS = [2, 3, 5, 12, 30, 48, 70, 99, 101, 400, 3000]


def _span(rng, length, longest):
    start = rng.randrange(length + 1)
    return slice(start, start + rng.randint(1, longest))


def characters(rng, text, other):
    """Inserts, replaces, drops, repeats or splices some characters."""
    span = _span(rng, len(text), rng.choice([1, 1, 4, 40]))
    odd, borrowed = rng.choice(CHARACTERS), other[_span(rng, len(other), 60)]
    old = text[span]
    if rng.random() < 0.1:
        return text[: span.start] + rng.choice(["", other[rng.randrange(len(other)) :]])
    new = rng.choice([odd, odd + old, odd + old, "", old * rng.choice(REPEATS), borrowed])
    return text[: span.start] + new + text[span.stop :]


def _is_variable(token):
    return token.isidentifier() and not any(token in family for family in FAMILIES)


def tokens(rng, text, other):
    """Changes one token, most often for another of its kind."""
    found = [x for x in TOKEN.finditer(text) if x[0] not in "(),{}" or rng.random() < 0.1]
    if not found:
        return other
    token = rng.choice(found)
    alike = next((family for family in FAMILIES if token[0] in family), None)
    if alike is None:
        names = [x[0] for x in found if _is_variable(x[0]) and x[0].islower() == token[0].islower()]
        alike = names if token[0].isidentifier() and rng.random() < 0.8 else NUMBERS
    if not alike or rng.random() < 0.1:
        alike = ["", f"{token[0]} {token[0]}", rng.choice(TOKEN.findall(other))]
    return f"{text[: token.start()]}{rng.choice(alike)}{text[token.end() :]}"


def _operands(text):
    """Where the names, numbers and calls of the right sides start and end."""
    spans = []
    for token in TOKEN.finditer(text, max(text.find("{"), 0)):
        if token[0][0].isdigit() or _is_variable(token[0]):
            end, depth = token.end(), 0
            while end < len(text) and (depth or (end == token.end() and text[end] == "(")):
                depth += (text[end] == "(") - (text[end] == ")")
                end += 1
            if not re.match(r"\s*(\w*[+*]?=(?!=)|in\b)", text[end : end + 20]):
                spans.append((token.start(), end))
        if len(spans) == 100:
            break
    return spans or [(0, len(text))]


def subtrees(rng, text, other):
    """Replaces an operand, wraps it once or many times, or gives the last statement a clause."""
    spans = _operands(text)
    start, end = rng.choice(spans)
    nearby = [text[a:b] for a, b in spans if abs(a - start) < 40]
    pool = nearby * 4 + ["1", "2", "3"] + [rng.choice(NUMBERS)] * (len(nearby) // 2)
    fields = {"a": rng.choice(pool), "b": rng.choice(pool), "type": rng.choice(FAMILIES[4])}
    fields |= {"function": rng.choice(FAMILIES[5]), "name": rng.choice([*nearby, "t"])}
    new, kind = text[start:end], rng.random()
    if kind < 0.1:
        head, brace, tail = text.rpartition("}")
        joint = "," if "where" in head.rstrip().rpartition("\n")[2] else " where"
        return f"{head}{joint} {rng.choice(CLAUSES).format(E=new, **fields)} {brace}{tail}"
    if kind < 0.2:
        new = rng.choice([fields["a"], other[slice(*rng.choice(_operands(other)))]])
    else:
        forms = rng.sample(FORMS, rng.randint(1, 3))
        for _ in range(rng.choice(REPEATS) if kind < 0.23 else 1):
            new = rng.choice(forms).format(E=new, **fields) if len(new) < 20_000 else new
    return text[:start] + new + text[end:]


def lines(rng, text, other):
    """Drops, repeats, moves or borrows a line."""
    found = text.split("\n")
    line = rng.choice(found[1:-1] or found)
    if rng.random() < 0.4:
        found.remove(line)
    new = rng.choice([[], [line], [line], [line] * 3, [rng.choice(other.split("\n"))]])
    place = rng.randint(1, max(len(found) - 1, 1))
    return "\n".join(found[:place] + new + found[place:])


def mutated_source(rng, text, other):
    for _ in range(rng.choice([1, 1, 1, 1, 1, 1, 2, 4])):
        text = rng.choices([characters, tokens, subtrees, lines], [3, 3, 6, 1])[0](rng, text, other)
    return text


ODD_VALUES = [None, True, False, 1.0, 2.5, float("nan"), float("inf"), "", ".", "#", "4", [], {}]
ODD_VALUES += [[[]], [0, 0], [[0, 0]], [[1, 2, 3]], [None], [True], {"a": 1}, "x" * 20_000]


def _places(data):
    """Each (container, key) inside `data`."""
    if isinstance(data, dict | list):
        for key in list(data) if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from _places(data[key])


def _other_value(rng, old, words):
    if rng.random() < 0.25:
        nested = json.loads("[" * (depth := rng.choice(REPEATS[:8])) + "]" * depth)
        return copy.deepcopy(rng.choice([*ODD_VALUES, *words[:3], 2, nested, [old], [old, old]]))
    if isinstance(old, str):
        alike = [word for word in words if ("." in word) == ("." in old)]
        return characters(rng, old, old + " ") if rng.random() < 0.15 else rng.choice(alike or [""])
    if isinstance(old, bool):
        return not old
    return rng.choice(INTEGERS if isinstance(old, int) else [*words, None])


def values(rng, data, words, keys):
    """Changes, drops or adds one value inside `data`. `words` and `keys` are likely strings."""
    places = list(_places(data))
    if not places:
        return
    parent, key = rng.choice(places)
    kind = rng.random()
    if kind < 0.7:
        parent[key] = _other_value(rng, parent[key], words)
    elif kind < 0.8:
        del parent[key]
    elif isinstance(parent, list):
        parent.insert(rng.randrange(len(parent) + 1), copy.deepcopy(parent[key]))
    else:
        parent[rng.choice(keys)] = _other_value(rng, rng.choice([True, 1, "", "."]), words)
