import pytest

from tcsched.errors import SourceError
from tcsched.expr.types import FLOAT32, INT32, DType
from tcsched.frontend.tc import Parameter, choose, parse
from tests.frontend.tc.support import assert_same, definition, program, run, source_error

CLEAN = "def f(float(N) X) -> (Y) {\n  Y(i) = X(i) + 1\n}\n"


@pytest.mark.parametrize(
    "source",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " # one\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("\n", "\n\n \n"),
        CLEAN.replace("\n", " # déjà vu, 行列\n"),
        CLEAN.replace(" ", "\n"),
        CLEAN.replace("(Y)", "Y") + "# the end",
        "def f(float32(N)X)->(Y){Y(i)=X(i)+1}",
    ],
)
def test_layout_does_not_matter(source):
    assert program(source, (3,)) == program(CLEAN, (3,))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_message_points_at_the_place(newline):
    source = newline.join(["\ufeffdef f(float(N) X) -> (Y) { # é", "", "\tY(i) =\tZ(i)", "}"])
    with pytest.raises(SourceError) as caught:
        parse(source)
    assert (caught.value.line, caught.value.column) == (3, 9)
    head, line, caret = str(caught.value).split("\n")
    assert head.startswith("line 3, column 9: 'Z' is not")
    for width in (2, 4, 8):
        assert line.expandtabs(width).index("Z") == caret.expandtabs(width).index("^")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (" = ", "\xa0= ", "U+00A0 NO-BREAK SPACE"),
        ("+", "\u2212", "U+2212 MINUS SIGN"),
        ("+", "\u200b+", "U+200B ZERO WIDTH SPACE"),
        ("->", "\u2192", "U+2192 RIGHTWARDS ARROW"),
        ("X", "\xc9", "outside its comments, a source is ASCII"),
        ("X", "\ud800", "(U+D800)"),
        ("def", "\ufeffdef".encode().decode("cp1252"), "read the file as 'utf-8-sig'"),
        ("}", "}\n\ufeffdef", "a byte order mark, which may only start a source"),
    ],
)
def test_a_character_from_a_word_processor_is_named(old, new, cause):
    assert cause in source_error(CLEAN.replace(old, new))


def test_a_long_line_is_cut_around_the_caret():
    terms = " + X(i)" * 500
    message = source_error(f"def f(float(N) X) -> Y {{ Y(i) = 1{terms} + Z(i){terms} }}")
    _, line, caret = message.split("\n")
    assert len(line) < 250
    assert line.index("Z") == caret.index("^")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2.", 2),
        (".5", 0.5),
        ("1e-05", 1e-5),
        ("1.5E+2", 150),
        ("007", 7),
        ("X.0", 3),
        ("X.0+.5", 3.5),
        ("10 - 3 - 2", 5),
        ("2 + 3 * 4 % 5", 4),
        ("- -2 * -3", -6),
        ("1 > 2 ? 1 : 2 > 1 ? 2 : 3", 2),
        ("1 < 2 || 1 < 2 && 2 < 1", 1),
        ("!(1 < 2) || 1 != 1", 0),
    ],
)
def test_tokens_and_precedence(text, value):
    assert_same(run(f"def f(float(N) X) -> (float y) {{ y = {text} }}", [0, 0, 0]), value, "f4")


def test_names_that_resemble_other_tokens():
    source = """def tanh(float(N) argmin, float(N) integer) -> (logsumexp, xmax) {
        logsumexp(j0) = argmin(j0) - integer(j0)  xmax=argmin(0)
    }"""
    difference, head = run(source, [5, 7], [1, 2])
    assert_same(difference, [4, 5], "f4")
    assert_same(head, 5, "f4")


def test_the_signature():
    parsed = definition(
        """def f(byte(N,3) X, float a, int s, int w, int b, int n) -> (Y, int(b) H) {
            Y(i) += X(s * i, k) * n * a where k in 0:w
            T += a
            H(X(i, 0)) +=! 1
        }"""
    )
    assert (parsed.name, parsed.results, parsed.unreset) == ("f", ("Y", "H"), {"Y": "+", "T": "+"})
    assert parsed.parameters == (
        Parameter("X", DType.UINT8, 2, False),
        Parameter("a", FLOAT32, 0, False),
        *(Parameter(name, INT32, 0, True) for name in "swb"),
        Parameter("n", INT32, 0, False),
    )


def test_choosing_a_def():
    defs = parse("def forward() -> y { y = 1 } def backward() -> y { y = 2 }")
    assert choose(defs, "backward").name == "backward"
    with pytest.raises(SourceError, match="'forward', 'backward'; did you mean 'forward'"):
        choose(defs, "froward")
    with pytest.raises(SourceError, match="name= must name one of the source's defs"):
        choose(defs, None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "expected 'def' but found the end"),
        ("def f() -> Y { Y = 1", "expected a statement or '}' but found the end"),
        ("def f() -> Y { Y = (1 }", "expected ')' but found '}'"),
        ("def f() -> Y { Y <=> 1 }", "expected an assignment such as '=' or '+=!' but found '<=>'"),
        ("def f() -> Y { Y argmax= 1 }", "expected an assignment"),
        ("def f() -> Y { Y = 1 + }", "expected an expression but found '}'"),
        ("def f() -> Y { Y = 1; }", "found ';'; statements have no terminator"),
        ("def f() -> Y { Y = 2 ** 3 }", "found '**'; write pow(x, y)"),
        ("def f() -> Y { Y = 1 < 2 & 1 < 2 }", "found '&'; write '&&'"),
        ("def f() -> Y { Y = 1 < 2 < 3 }", "comparisons do not chain; join them with '&&'"),
        ("def f() -> Y { Y = 1 < 2 ? 3 }", "expected ':' but found '}'"),
        ("def f() -> Y { Y = 1 where i }", "expected 'in' or '=' but found '}'"),
        ("def f() -> Y { Y = \u0663 }", "expected an expression but found '\u0663'"),
        ("def f() -> Y { Y =\u00a01 }", "found '\\xa0'"),
        ("def f() -> Y {{ Y = 1 }}", "doubled braces need constants="),
        ("def f() { Y = 1 }", "expected '->' but found '{'"),
        ("def f(float in) -> Y { Y = 1 }", "found 'in', which is a reserved word"),
        ("def f(flaot a) -> Y { Y = a }", "found 'flaot'; did you mean 'float'?"),
        ("def f() -> (duoble(2) Y) { }", "not an element type; did you mean 'double'?"),
        ("def f() -> Y { Y = 1 } def g() -> Y { Y = f() }", "defs cannot call each other"),
        (b"def f() -> Y { Y = 1 }", "the source must be a str, not bytes"),
        (None, "the source must be a str, not NoneType"),
    ],
)
def test_syntax_errors(source, message):
    assert message in source_error(source)


TEMPLATE = "def f({kind}(N) X) -> (Y) {{\n  Y(i) = X({step} * i) + {shift:.1f}\n}}"


def test_constants_are_filled_in():
    constants = {"kind": "double", "step": 2, "shift": 0.5, "unused": object()}
    expected = program(TEMPLATE.format(**constants), (5,))
    assert definition(TEMPLATE, constants).template.instantiate([(5,)]) == expected


@pytest.mark.parametrize(
    ("source", "constants", "message"),
    [
        (TEMPLATE, {"kind": "int", "stepp": 1}, "no 'step'; did you mean 'stepp'?"),
        (TEMPLATE, {"kind": "int"}, "line 2, column 12"),
        (TEMPLATE, {"kind": "int", "step": 1, "shift": "a"}, "cannot fill in this field"),
        (TEMPLATE, ["kind"], "constants must be a mapping, not list"),
        (TEMPLATE, {1: 2}, "the keys of constants must be strings"),
        (CLEAN, {}, "real braces are written '{{' and '}}'"),
        ("}", {}, "real braces are written '{{' and '}}'"),
        ("{}", {}, "a field needs a name"),
        ("{a.b}", {"a": 1}, "cannot fill in this field"),
        ("{a:>{b}}", {"a": 1, "b": 10**12}, "at most 3 digits"),
        ("{a}" * 1000, {"a": " " * 1000}, "too many characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_constants(source, constants, message):
    assert message in source_error(source, constants)
