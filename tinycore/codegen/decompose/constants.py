"""π and log(2) to more bits than a float has, and their division into floats."""

from __future__ import annotations

import math
from fractions import Fraction


def _odd_series(n: int, sign: int, bits: int) -> Fraction:
    """atan(1/n) for a sign of -1 and atanh(1/n) for 1, good to nearly `bits` bits."""
    total, power, k = 0, (1 << bits) // n, 0
    while power:
        total += sign**k * (power // (2 * k + 1))
        power //= n * n
        k += 1
    return Fraction(total, 1 << bits)


PI = 16 * _odd_series(5, -1, 1400) - 4 * _odd_series(239, -1, 1400)  # Machin's formula
LN2 = 2 * _odd_series(3, 1, 200)


def pieces(value: Fraction, *widths: int) -> list[float]:
    """Floats with these many significant bits, each the nearest to what the others left over."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        piece = round(value / unit) * unit
        found.append(float(piece))
        value -= piece
    return found
