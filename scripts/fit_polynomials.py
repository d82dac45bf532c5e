"""Derives the polynomials of the CPU's builtins by the Remez exchange. Needs mpmath.

python scripts/fit_polynomials.py > src/tcsched/codegen/llvm/math/coefficients.py
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Curve = Callable[[Any], Any]
GRID = 600


class Fit(NamedTuple):
    """A polynomial P(t) with the least greatest `weight(t) * |P(t) - curve(t)|` on low..high."""

    meaning: str
    terms: dict[str, int]  # for each LLVM type
    low: float
    high: float
    curve: Curve
    weight: Curve | None = None  # None: the relative error


def remez(fit: Fit, terms: int) -> tuple[list[Any], Any]:
    """The coefficients, lowest power first, and their error."""
    middle, radius = (fit.high + fit.low) / 2, (fit.high - fit.low) / 2
    points = [middle - radius * mp.cospi(mp.mpf(k + 0.5) / GRID) for k in range(GRID)]
    values = [fit.curve(t) for t in points]
    weights = [abs(fit.weight(t)) for t in points] if fit.weight else [1 / abs(v) for v in values]
    chosen = [int((k + 0.4) * GRID / (terms + 1)) for k in range(terms + 1)]
    while True:
        rows = [
            [*(points[i] ** power for power in range(terms)), (-1) ** turn / weights[i]]
            for turn, i in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in chosen])
        errors = [
            weight * (mp.polyval(coefficients[::-1], t) - value)
            for t, value, weight in zip(points, values, weights, strict=True)
        ]
        if (worst := max(map(abs, errors))) < 1.001 * abs(level):
            return coefficients, worst
        runs = groupby(enumerate(errors), key=lambda item: item[1] > 0)
        chosen = [max(run, key=lambda item: abs(item[1]))[0] for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)


def _inverse_erf_near(t: Any) -> Any:
    y = mp.sqrt(-mp.expm1(-t - 2))
    return mp.erfinv(y) / y


def _inverse_erf_far(t: Any) -> Any:
    w = mp.exp(t + 4)
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) + w, mp.sqrt(w)) / mp.sqrt(w)


def _scaled_bessel(order: int) -> Curve:
    def curve(t: Any) -> Any:
        x = 16 / (t + 1)
        return mp.besseli(order, x) * mp.sqrt(x) * mp.exp(-x)

    return curve


def _both(single: int, double: int) -> dict[str, int]:
    return {"float": single, "double": double}


FITS = {
    "EXP_HALF": Fit(
        "exp(r / 2) = 1 + r P(r)",
        _both(6, 11),
        -0.6932,
        0.6932,
        lambda r: mp.expm1(r / 2) / r,
        lambda r: r / mp.exp(r / 2),
    ),
    "EXPM1": Fit(
        "expm1(r) = r + r^2 P(r)",
        _both(5, 10),
        -0.3466,
        0.3466,
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
    ),
    "LOG1P": Fit(
        "log(1 + f) = f + f^2 P(f)",
        {"float": 8},
        -0.2929,
        0.4143,
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
    ),
    "ATANH": Fit(
        "2 atanh(s) = 2 s + s z P(z), z = s^2",
        {"double": 7},
        0,
        0.02944,
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
    ),
    "POW_LOG2": Fit(
        "log2((1 + s) / (1 - s)) = s P(z), z = s^2, as precisely as a float pow needs",
        {"double": 5},
        0,
        0.02944,
        lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.ln2,
    ),
    "POW_EXP2": Fit(
        "2^r = 1 + r P(r), likewise",
        {"double": 7},
        -0.5,
        0.5,
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
    ),
    "SIN": Fit(
        "sin(r) = r (1 + z P(z)), z = r^2",
        _both(3, 6),
        0,
        0.63,
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
    ),
    "COS": Fit(
        "cos(r) = 1 + z P(z), z = r^2",
        _both(4, 7),
        0,
        0.63,
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
    ),
    "ERF": Fit(
        "log(erfc(a)) = a P(a) - a, weighted by the error that it leaves in erf(a)",
        {"float": 8},
        0,
        4,
        lambda a: mp.log(mp.erfc(a)) / a + 1,
        lambda a: a * mp.erfc(a) / mp.erf(a),
    ),
    "ERF_WIDE": Fit(
        "the same, over the range in which a double erf(a) is not 1",
        {"double": 24},
        0,
        6,
        lambda a: mp.log(mp.erfc(a)) / a + 1,
        lambda a: a * mp.erfc(a) / mp.erf(a),
    ),
    "ERFINV_NEAR": Fit(
        "erfinv(y) = y P(w - 2), w = -log(1 - y^2)",
        {"double": 19},
        -2,
        2,
        _inverse_erf_near,
    ),
    "ERFINV_FAR": Fit(
        "erfcinv(c) = sqrt(w) P(log(w) - 4), w = -log(c)",
        {"double": 24},
        -2.473,
        2.613,
        _inverse_erf_far,
    ),
    "I0_FAR": Fit(
        "I0(x) = exp(x) / sqrt(x) P(16 / x - 1)", {"double": 24}, -1, 1, _scaled_bessel(0)
    ),
    "I1_FAR": Fit(
        "I1(x) = exp(x) / sqrt(x) P(16 / x - 1)", {"double": 24}, -1, 1, _scaled_bessel(1)
    ),
}


def main() -> None:
    mp.mp.dps = 60
    print('"""Minimax polynomials, lowest power first, written by scripts/fit_polynomials.py."""')
    print("\n# fmt: off")
    for name, fit in FITS.items():
        print(f"\n# {fit.meaning}\n{name} = {{")
        for scalar, terms in fit.terms.items():
            coefficients, error = remez(fit, terms)
            rounded = np.float32 if scalar == "float" else np.float64
            texts = [f"{rounded(float(c))!s}," for c in coefficients]
            print(f'    "{scalar}": (  # error {float(error):.1e}')
            for start in range(0, terms, 3):
                print(" " * 7, *texts[start : start + 3])
            print("    ),")
        print("}")


if __name__ == "__main__":
    main()
