"""Fits the polynomials of the transcendental functions, with the Remez exchange algorithm.

python tools/fit_polynomials.py > tinycore/codegen/decompose/coefficients.py
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp  # type: ignore[import-untyped]

Real = Any
Function = Callable[[Real], Real]
GRID_POINTS = 600
mp.mp.prec = 200


class Fit(NamedTuple):
    """P is to approximate `ideal`; an error in P changes the result by `weight` times as much."""

    name: str
    formula: str
    low: Real
    high: Real
    ideal: Function
    weight: Function
    terms: dict[int, int]  # how many coefficients, for each width of float


def _alternating_peaks(errors: list[Real], level: Real, count: int) -> list[int]:
    large = [i for i, error in enumerate(errors) if abs(error) > 0.999 * abs(level)]
    runs = itertools.groupby(large, lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def _minimax(grid: list[Real], values: list[Real], weights: list[Real], terms: int) -> list[Real]:
    chosen = [(2 * i + 1) * len(grid) // (2 * terms + 2) for i in range(terms + 1)]
    for _ in range(50):
        rows = [
            [*(grid[i] ** power for power in range(terms)), (-1) ** row / weights[i]]
            for row, i in enumerate(chosen)
        ]
        *found, level = mp.lu_solve(rows, [values[i] for i in chosen])
        errors = [(mp.polyval(found[::-1], x) - y) * w for x, y, w in zip(grid, values, weights)]
        if max(map(abs, errors)) < 1.01 * abs(level):
            return found
        chosen = _alternating_peaks(errors, level, terms + 1)
    raise ArithmeticError("the exchange does not converge")


def solve(fit: Fit, bits: int) -> tuple[list[float], float]:
    """The coefficients, and their error. Each is rounded before the higher ones are fitted."""
    angles = [mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS)]
    grid = [fit.low + (fit.high - fit.low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    values, weights = [fit.ideal(x) for x in grid], [abs(fit.weight(x)) for x in grid]
    coefficients = []
    for terms in range(fit.terms[bits], 0, -1):
        lowest = _minimax(grid, values, weights, terms)[0]
        with mp.workprec({32: 24, 64: 53}[bits]):
            coefficients.append(float(+lowest))
        values = [(y - coefficients[-1]) / x for x, y in zip(grid, values)]
        weights = [w * abs(x) for x, w in zip(grid, weights)]
    return coefficients, float(max(abs(y * w) for y, w in zip(values, weights)))


def _of_root(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


# The margins allow for a quotient that was rounded to the wrong side of a half.
_HALF_LN2 = mp.ln2 / 2 * 1.001
_QUARTER_PI = mp.pi / 4 * 1.01
_LARGEST_RATIO = (3 - 2 * mp.sqrt(2)) * 1.001

FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r P(r)",
        -_HALF_LN2,
        _HALF_LN2,
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        {32: 5, 64: 11},
    ),
    Fit(
        "EXP2",
        "2^r = 1 + r P(r)",
        -0.5,
        0.5,
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
        {32: 6, 64: 11},
    ),
    Fit(
        "EXP2_SHORT",
        "2^r = 1 + r P(r)",
        -0.5,
        0.5,
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
        {64: 7},
    ),
    Fit(
        "EXPM1",
        "exp(r) - 1 = r + r^2 P(r)",
        -_HALF_LN2,
        _HALF_LN2,
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        {32: 5, 64: 11},
    ),
    Fit(
        "LOG",
        "log(1 + f) = f + f^2 P(f)",
        mp.sqrt(0.5) - 1,
        mp.sqrt(2) - 1,
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
        {32: 8},
    ),
    Fit(
        "ATANH",
        "2 atanh(s) = 2s + s^3 P(s^2)",
        0,
        _LARGEST_RATIO**2,
        _of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        _of_root(lambda s: s**3 / (2 * mp.atanh(s))),
        {64: 7},
    ),
    Fit(
        "ATANH_SHORT",
        "2 atanh(s) / log(2) = s P(s^2)",
        0,
        _LARGEST_RATIO**2,
        _of_root(lambda s: 2 * mp.atanh(s) / s / mp.ln2),
        _of_root(lambda s: s * mp.ln2 / (2 * mp.atanh(s))),
        {64: 5},
    ),
    Fit(
        "ATANH_LONG",
        "2 atanh(s) = 2s + 2s^3 / 3 + s^5 P(s^2)",
        0,
        _LARGEST_RATIO**2,
        _of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        _of_root(lambda s: s**5 / (2 * mp.atanh(s))),
        {32: 3, 64: 8},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2)",
        0,
        _QUARTER_PI**2,
        _of_root(lambda r: (mp.sin(r) - r) / r**3),
        _of_root(lambda r: r**3 / mp.sin(r)),
        {32: 3, 64: 6},
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2)",
        0,
        _QUARTER_PI**2,
        _of_root(lambda r: (mp.cos(r) - 1) / r**2),
        _of_root(lambda r: r**2 / mp.cos(r)),
        {32: 4, 64: 7},
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t^3 P(t^2)",
        0,
        1,
        _of_root(lambda t: (mp.atan(t) - t) / t**3),
        _of_root(lambda t: t**3 / mp.atan(t)),
        {32: 8, 64: 20},
    ),
    Fit(
        "ERF",
        "erf(x) = y / sqrt(1 + y^2), y = x P(x^2)",
        0,
        16,
        _of_root(lambda x: mp.erf(x) / mp.sqrt(1 - mp.erf(x) ** 2) / x),
        _of_root(lambda x: x * (1 - mp.erf(x) ** 2) ** 1.5 / mp.erf(x)),
        {32: 9},
    ),
    Fit(
        "ERF_NEAR",
        "erf(x) = x + x P(x^2)",
        0,
        1,
        _of_root(lambda x: mp.erf(x) / x - 1),
        _of_root(lambda x: x / mp.erf(x)),
        {64: 12},
    ),
    Fit(
        "ERF_FAR",
        "erf(x) = 1 - exp(-x^2) P(t), t = (x - 2) / (x + 2)",
        -mp.mpf(1) / 3,
        0.5,
        lambda t: mp.erfc(x := 2 * (1 + t) / (1 - t)) * mp.exp(x**2),
        lambda t: mp.exp(-((x := 2 * (1 + t) / (1 - t)) ** 2)) / mp.erf(x),
        {64: 12},
    ),
]


def main() -> None:
    print('"""Minimax polynomials for each width of float, from the constant term up.\n')
    print("Written by tools/fit_polynomials.py. Each error is the largest relative one of the")
    print('left side, in exact arithmetic.\n"""')
    for fit in FITS:
        print(f"\n# {fit.formula}, with P on [{float(fit.low):.4g}, {float(fit.high):.4g}].")
        print(f"{fit.name}: dict[int, tuple[float, ...]] = {{")
        for bits in fit.terms:
            coefficients, error = solve(fit, bits)
            print(f"    {bits}: (  # error {error:.1e}")
            print("".join(f"        {c!r},\n" for c in coefficients) + "    ),")
        print("}")


if __name__ == "__main__":
    main()
