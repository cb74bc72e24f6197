"""Python's operators on tensors. The in-place ones write, so every alias sees them."""

from __future__ import annotations

from typing import Self

import numpy as np

from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp
from tinycore.tensor.arguments import DTypeError, ShapeError
from tinycore.tensor.elementwise import Elementwise, Operand
from tinycore.tensor.promotion import can_hold_kind
from tinycore.tensor.storage import Storage

_COMPARABLE = (Storage, int, float, UOp, np.generic, np.ndarray, list, tuple)


class Operators(Elementwise):
    __slots__ = ()

    def _update(self, result: Self) -> Self:
        """Write the result of an in-place operator."""
        if result._shape != self._shape:
            raise ShapeError(
                f"a result of shape {result._shape} cannot be written in place to a tensor of "
                f"shape {self._shape}"
            )
        if not can_hold_kind(self._dtype, result._dtype):
            raise DTypeError(
                f"a result of {result._dtype} cannot be written in place to a tensor of "
                f"{self._dtype}"
            )
        return self._write(result.uop.cast(self._dtype), result, keep_history=True)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, x: object) -> Self:  # type: ignore[override]
        return self.eq(x) if isinstance(x, _COMPARABLE) else NotImplemented

    def __ne__(self, x: object) -> Self:  # type: ignore[override]
        return self.ne(x) if isinstance(x, _COMPARABLE) else NotImplemented

    def __lt__(self, x: Operand) -> Self:
        return self._compare(Ops.CMPLT, x)

    def __le__(self, x: Operand) -> Self:
        return self._compare(Ops.CMPLE, x)

    def __gt__(self, x: Operand) -> Self:
        return self._compare(Ops.CMPLT, x, reverse=True)

    def __ge__(self, x: Operand) -> Self:
        return self._compare(Ops.CMPLE, x, reverse=True)

    def __pos__(self) -> Self:
        return self.clone()

    def __neg__(self) -> Self:
        return self.neg()

    def __abs__(self) -> Self:
        return self.abs()

    def __invert__(self) -> Self:
        return self.bitwise_not()

    def __add__(self, x: Operand) -> Self:
        return self.add(x)

    def __radd__(self, x: Operand) -> Self:
        return self.add(x, reverse=True)

    def __iadd__(self, x: Operand) -> Self:
        return self._update(self.add(x))

    def __sub__(self, x: Operand) -> Self:
        return self.sub(x)

    def __rsub__(self, x: Operand) -> Self:
        return self.sub(x, reverse=True)

    def __isub__(self, x: Operand) -> Self:
        return self._update(self.sub(x))

    def __mul__(self, x: Operand) -> Self:
        return self.mul(x)

    def __rmul__(self, x: Operand) -> Self:
        return self.mul(x, reverse=True)

    def __imul__(self, x: Operand) -> Self:
        return self._update(self.mul(x))

    def __truediv__(self, x: Operand) -> Self:
        return self.div(x)

    def __rtruediv__(self, x: Operand) -> Self:
        return self.div(x, reverse=True)

    def __itruediv__(self, x: Operand) -> Self:
        return self._update(self.div(x))

    def __floordiv__(self, x: Operand) -> Self:
        return self.div(x, rounding_mode="floor")

    def __rfloordiv__(self, x: Operand) -> Self:
        return self.div(x, reverse=True, rounding_mode="floor")

    def __ifloordiv__(self, x: Operand) -> Self:
        return self._update(self.div(x, rounding_mode="floor"))

    def __mod__(self, x: Operand) -> Self:
        return self.mod(x)

    def __rmod__(self, x: Operand) -> Self:
        return self.mod(x, reverse=True)

    def __imod__(self, x: Operand) -> Self:
        return self._update(self.mod(x))

    def __pow__(self, x: Operand) -> Self:
        return self.pow(x)

    def __rpow__(self, x: Operand) -> Self:
        return self.pow(x, reverse=True)

    def __ipow__(self, x: Operand) -> Self:
        return self._update(self.pow(x))

    def __lshift__(self, x: Operand) -> Self:
        return self.lshift(x)

    def __rlshift__(self, x: Operand) -> Self:
        return self.lshift(x, reverse=True)

    def __ilshift__(self, x: Operand) -> Self:
        return self._update(self.lshift(x))

    def __rshift__(self, x: Operand) -> Self:
        return self.rshift(x)

    def __rrshift__(self, x: Operand) -> Self:
        return self.rshift(x, reverse=True)

    def __irshift__(self, x: Operand) -> Self:
        return self._update(self.rshift(x))

    def __xor__(self, x: Operand) -> Self:
        return self.bitwise_xor(x)

    def __rxor__(self, x: Operand) -> Self:
        return self.bitwise_xor(x, reverse=True)

    def __ixor__(self, x: Operand) -> Self:
        return self._update(self.bitwise_xor(x))

    def __and__(self, x: Operand) -> Self:
        return self.bitwise_and(x)

    def __rand__(self, x: Operand) -> Self:
        return self.bitwise_and(x, reverse=True)

    def __iand__(self, x: Operand) -> Self:
        return self._update(self.bitwise_and(x))

    def __or__(self, x: Operand) -> Self:
        return self.bitwise_or(x)

    def __ror__(self, x: Operand) -> Self:
        return self.bitwise_or(x, reverse=True)

    def __ior__(self, x: Operand) -> Self:
        return self._update(self.bitwise_or(x))
