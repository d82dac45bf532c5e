"""Prints the fuzzer's tree as TC, with random spellings, parentheses, spaces and comments."""

from tests.fuzz.tree import COMPARISONS, Apply, Extent, Name, Number, Read

LEVELS = {"?:": 0, "||": 1, "&&": 2} | dict.fromkeys(COMPARISONS, 3)
LEVELS |= {"+": 4, "-": 4, "*": 5, "/": 5, "//": 5, "%": 5, "neg": 6, "!": 6}
SYNONYMS = {"int32": "int", "uint8": "byte", "float": "float32", "double": "float64"}
SYNONYMS |= {"half": "float16"}
GAPS = [" "] * 6 + ["  ", "\t", "\n", "\r\n", " # where } ( é\n"]


class _Printer:
    def __init__(self, rng):
        self.rng, self.is_untidy = rng, rng.random() < 0.15

    def gap(self, needed=False):
        return self.rng.choice(GAPS + [""] * 6 * (not needed)) if self.is_untidy else " "

    def word(self, name):
        return SYNONYMS.get(name, name) if self.rng.random() < 0.3 else name

    def listed(self, items):
        return "(" + f",{self.gap()}".join(map(str, items)) + ")"

    def number(self, value):
        text = repr(value)
        if isinstance(value, int) or self.rng.random() < 0.7:
            return text
        short = text.removeprefix("0") if text.startswith("0.") else text
        return self.rng.choice([f"{value:.17e}", text[:-1] if text.endswith(".0") else short])

    def expr(self, node, least=0):
        level = LEVELS.get(node.op, 7) if isinstance(node, Apply) else 7
        match node:
            case Number(value):
                text = self.number(value)
            case Name(name):
                text = name
            case Extent(tensor, dim):
                text = f"{tensor}.{dim}"
            case Read():
                text = self.read(node)
            case Apply("?:", (test, yes, no)):
                parts = self.expr(test, 1), "?", self.expr(yes), ":", self.expr(no)
                text = self.gap().join(parts)
            case Apply("neg" | "!" as op, (operand,)):
                text = op.replace("neg", "-") + self.expr(operand, level)
            case Apply(op, (a, b)) if op in LEVELS:
                first = self.expr(a, level + (op in COMPARISONS))
                text = self.gap().join([first, op, self.expr(b, level + 1)])
            case Apply(op, args):
                text = self.word(op) + self.listed(map(self.expr, args))
        is_spare = self.is_untidy and level < 7 and self.rng.random() < 0.2
        return f"({text})" if level < least or is_spare else text

    def read(self, node, may_be_bare=True):
        is_bare = may_be_bare and not node.args and self.rng.random() < 0.6
        return node.tensor + ("" if is_bare else self.listed(map(self.expr, node.args)))

    def statement(self, node):
        clauses = [f"{x} in {self.expr(a, 1)}:{self.expr(b, 1)}" for x, a, b in node.ranges]
        clauses += [f"{name} = {self.expr(value)}" for name, value in node.lets]
        clauses += [f"exists {self.read(read, False)}" for read in node.exists]
        # Right after "+=", a "!" would join that token.
        parts = [self.read(node.left), node.assign, self.expr(node.value)]
        parts += ["where", f",{self.gap()}".join(clauses)] if clauses else []
        return self.gap(True).join(parts)

    def declaration(self, node):
        if node.dtype is None:
            return node.name
        dims = self.listed(node.dims) if node.dims or self.rng.random() < 0.2 else ""
        return f"{self.word(node.dtype)}{dims} {node.name}"


def text_of(definition, rng):
    printer = _Printer(rng)
    parameters = printer.listed(map(printer.declaration, definition.parameters))
    results = printer.listed(map(printer.declaration, definition.results))
    if results[1:-1].isidentifier() and rng.random() < 0.5:
        results = results[1:-1]
    body = "".join(f"\n  {printer.statement(x)}" for x in definition.statements)
    return f"def f{parameters} -> {results} {{{body}\n}}"
