"""Random differentiable defs, whose derived gradients are compared with finite differences."""

import random
import re

import numpy as np

import tcsched as tc
from tcsched.autodiff import differentiate
from tcsched.loopnest.nest import state_of
from tests.autodiff.support import floats, runner

STEP = 1e-6
UNARY = (
    *("sin({})", "tanh({})", "-({})", "fabs({})", "exp(cos({}))", "erf({})", "fmax({}, 0)"),
    *("sqrt(1 + pow({}, 2))", "log(2 + sin({}))", "(0.5 * {})", "floor({})"),
    *("cos(sqrt(fabs({})))", "(1 / (1 + exp(800 * (3 + sin({})))))"),  # a pole, and an overflow
)
BINARY = (
    *("({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2 + cos({})))", "max({}, {})"),
    *("min({}, {})", "fmin({}, {})", "hypot({}, {})", "fdim({}, {})", "fma({0}, {1}, {0})"),
    *("({0} > 0.1 ? sqrt({0}) : {1})", "({0} < {1} ? {0} * {1} : sin({1}))"),
)
FOLDS = ("+=", "+=", "+=", "*=", "max=", "min=")


class Def:
    """The text of a def and its inputs. `shapes` has the extents of each float tensor so far."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sizes = {name: rng.choice([1, 2, 3, 3, 4, 5, 7]) for name in "LMN"}
        self.shapes = {name: self.shape() for name in "ABC"[: rng.randint(1, 3)]}
        self.shapes["Z"] = tuple(self.sizes)  # so that every size is in the signature
        values = np.random.default_rng(seed)
        self.inputs = [values.standard_normal(self.extents(name)) for name in self.shapes]
        self.inputs.append(values.integers(0, 50, self.sizes["N"], np.int32))
        parameters = [*map(self.declared, self.shapes), "int32(N) Ids"]
        self.written, self.typed = [], []
        body = "".join(f"    {self.statement()}\n" for _ in range(rng.randint(1, 5)))
        results = [x for x in self.written[:-1] if rng.random() < 0.3]
        results = dict.fromkeys([self.written[-1], *results, *self.typed])
        listed = ", ".join(map(self.declared, results))
        self.source = f"def f({', '.join(parameters)}) -> ({listed}) {{\n{body}}}"
        self.dynamic = [name for name in self.sizes if seed % 3 == 0 and rng.random() < 0.7]

    def shape(self):
        return tuple(self.rng.choices("LMN", k=self.rng.choice([0, 1, 1, 1, 1, 2, 2, 2])))

    def extents(self, name):
        return [self.sizes[size] for size in self.shapes[name]]

    def declared(self, name):
        return f"double({','.join(self.shapes[name])}) {name}"

    def affine(self, spans):
        chosen = self.rng.sample(list(spans), self.rng.randint(0, min(2, len(spans))))
        terms = [f"{self.rng.choice([1, 1, 1, 2, 3, -1, -2])} * {index}" for index in chosen]
        total = f"({' + '.join([*terms, str(self.rng.randint(-1, 3))])})"
        return self.rng.choice(["{}", "{}", "{}", "({} / 2)", "({} % 3)"]).format(total)

    def subscript(self, size, spans, guards):
        """`spans` has the size that bounds each index. A subscript may add to `guards`, if any."""
        fitting = [index for index, span in spans.items() if span == size]
        kind = self.rng.random()
        if fitting and kind < 0.6:
            return self.rng.choice(["{}", "{}", "{}", f"{size} - 1 - {{}}"]).format(
                self.rng.choice(fitting)
            )
        at = self.affine(spans)
        if guards is not None and kind < 0.85 and any(index in at for index in spans):
            guards += [f"{at} >= 0", f"{at} < {size}"]
            return at
        wrapped = [f"{at} % {size}", f"min(max({at}, 0), {size} - 1)", f"Ids({at} % N) % {size}"]
        if guards is not None and (own := [index for index in spans if spans[index] == "N"]):
            at = f"Ids({own[0]}) % 9"
            if self.rng.random() < 0.4:
                guards.append(f"{own[0]} >= 0 && {at} < {size}")
                return at
        return self.rng.choice(wrapped)

    def value(self, spans, target, own, depth):
        """`own` is the one read of `target` that is allowed, if there is one."""
        rng = self.rng
        if depth and rng.random() < 0.8:
            operands = [self.value(spans, target, own, depth - 1) for _ in range(2)]
            return rng.choice(UNARY if rng.random() < 0.35 else BINARY).format(*operands)
        if own and rng.random() < 0.3:
            return own
        names = [name for name in [*self.shapes, *self.written * 2] if name != target]
        name, guards = rng.choice(names), []
        read = f"{name}({', '.join(self.subscript(x, spans, guards) for x in self.shapes[name])})"
        return f"({' && '.join(guards)} ? {read} : {rng.choice([0, 0, 0.5])})" if guards else read

    def statement(self):
        rng = self.rng
        is_new = not self.written or rng.random() < 0.5
        target = f"T{len(self.written)}" if is_new else rng.choice(self.written)
        shape = self.shape() if is_new else self.shapes[target]
        spans = dict(zip("ij", shape, strict=False))
        left, own = ", ".join(spans), None
        kind = rng.choice(["assign", "assign", "reduce", "reduce", "scatter"])
        if kind == "assign":
            operator = "=" if is_new else rng.choice(["=", "=", *FOLDS])
            own = None if is_new else f"{target}({left})"
        else:
            spans |= {index: rng.choice("LMN") for index in "kr"[: rng.choice([1, 1, 2])]}
            operator = rng.choice(FOLDS) + "!" * (is_new or rng.random() < 0.2)
            if kind == "scatter" and shape:
                left = ", ".join(self.subscript(size, spans, None) for size in shape)
                if operator[:3] in ("min", "max") and "!" in operator:
                    operator = "+=!"  # or elements that no term names would be infinite
                self.typed += [target] * is_new
            elif rng.random() < 0.15:
                operator = "logsumexp=!"
        is_partial = not is_new and "!" not in operator and rng.random() < 0.4
        value = self.value(spans, target, own, rng.randint(0, 2))
        used = [x for x in spans if re.search(rf"\b{x}\b", f"{left} {value}")]
        ranges = [f"{x} in {int(is_partial and rng.random() < 0.6)}:{spans[x]}" for x in used]
        self.shapes[target] = shape
        self.written.append(target)
        return f"{target}({left}) {operator} {value}{' where ' * bool(ranges)}{', '.join(ranges)}"


def compare(program, inputs, sizes, rng, target):
    """Checks a random direction along each input. Gives the backward program, its arguments, and
    how many of the directions met no kink."""
    forward = runner(program, **sizes)
    wanted = [n for n in floats(program.inputs) if rng.random() < 0.8]
    seeded = [n for n in floats(program.outputs) if n == 0 or rng.random() < 0.7]
    outputs = runner(program, target, **sizes)(inputs)
    seeds = [rng.standard_normal(output.shape) for output in outputs]
    if not wanted:
        return None, None, 0
    backward = differentiate(program, wanted, seeded)
    arguments = [[*inputs, *outputs, *seeds][source] for source in backward.sources]
    gradients = runner(backward.program, target, **sizes)(arguments)

    def loss(position, change):
        moved = forward([x + change if n == position else x for n, x in enumerate(inputs)])
        return sum((moved[n] * seeds[n]).sum() for n in seeded)

    middle, smooth = loss(None, 0), 0
    noise = 1e-7 * (1 + sum(abs(outputs[n] * seeds[n]).sum() for n in seeded))
    for position, gradient in zip(wanted, gradients, strict=True):
        direction = rng.standard_normal(inputs[position].shape)
        right = (loss(position, STEP * direction) - middle) / STEP
        left = (middle - loss(position, -STEP * direction)) / STEP
        if abs(right - left) <= 1e-3 * abs(right) + 100 * noise:
            found, name = (gradient * direction).sum(), program.inputs[position].name
            allowed = 1e-5 * abs(right) + abs(right - left) + noise
            assert abs(found - (left + right) / 2) <= allowed, f"{name}: {found}, not {right}"
            smooth += 1
    return backward.program, arguments, smooth


def check_seed(seed, target="reference"):
    """How many first and second derivatives of one random def were compared."""
    made, rng = Def(seed), np.random.default_rng(seed)
    try:
        nest = tc.define(made.source, dynamic=made.dynamic).loop_nest(*made.inputs)
        program, arguments, first = compare(
            state_of(nest).program, made.inputs, made.sizes, rng, target
        )
        # A saved maximum cannot move apart from its terms.
        saved = {
            x.target.name for x in state_of(nest).program.stages if x.reducer in ("min", "max")
        }
        if not first or saved & {buffer.name for buffer in program.inputs}:
            return first, 0
        try:
            return first, compare(program, arguments, made.sizes, rng, target)[2]
        except tc.ArgumentError as error:
            if "more than 50000 operations" not in str(error):  # a stated limit
                raise
            return first, 0
    except Exception as error:
        error.add_note(f"seed {seed}, {made.sizes}, dynamic={made.dynamic}\n{made.source}")
        raise
