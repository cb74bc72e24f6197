"""The ops that Hexagon has no instruction for, as LLVM functions, so that a kernel imports nothing.

The float ones are correctly rounded. They work on the bits of a double, which is only converted:
widening makes a subnormal normal, and narrowing rounds, overflows and underflows.
"""

from __future__ import annotations

from tinycore.backend import Ops

_DECLARATIONS = (
    "declare i32 @llvm.ctlz.i32(i32, i1)",
    "declare i32 @llvm.abs.i32(i32, i1)",
    "declare float @llvm.fabs.f32(float)",
    "declare float @llvm.copysign.f32(float, float)",
)
_INFINITY, _NAN = "0x7FF0000000000000", "0x7FF8000000000000"


def _taken_apart(x: str) -> str:
    """Defines `%x.digits`, of 24 bits, and `%x.exponent`, as a double has it."""
    return f"""
  %{x}.size = call float @llvm.fabs.f32(float %{x})
  %{x}.wide = fpext float %{x}.size to double
  %{x}.bits = bitcast double %{x}.wide to i64
  %{x}.exponent = lshr i64 %{x}.bits, 52
  %{x}.upper = lshr i64 %{x}.bits, 29
  %{x}.word = trunc i64 %{x}.upper to i32
  %{x}.fraction = and i32 %{x}.word, u0x7FFFFF
  %{x}.digits = or i32 %{x}.fraction, u0x800000
  %{x}.nonzero = fcmp ogt float %{x}.size, 0.0
  %{x}.finite = fcmp olt float %{x}.size, {_INFINITY}
  %{x}.ordinary = and i1 %{x}.nonzero, %{x}.finite"""


# `%rounded` is `%digits`, and a half more if they are `%inexact`, times 2 to the `%scale` + 1.
_PUT_TOGETHER = """
  %sticky = zext i1 %inexact to i32
  %doubled = shl i32 %digits, 1
  %all = or i32 %doubled, %sticky
  %whole = uitofp i32 %all to double
  %whole.bits = bitcast double %whole to i64
  %shift = shl i64 %scale, 52
  %scaled.bits = add i64 %whole.bits, %shift
  %scaled = bitcast i64 %scaled.bits to double
  %rounded = fptrunc double %scaled to float"""

_UNSIGNED_QUOTIENT = """i32 @unsigned_quotient(i32 %a, i32 %b) noinline nounwind {
entry:
  %a.zeros = call i32 @llvm.ctlz.i32(i32 %a, i1 false)
  %b.zeros = call i32 @llvm.ctlz.i32(i32 %b, i1 false)
  %gap = sub i32 %b.zeros, %a.zeros
  %small = icmp slt i32 %gap, 0
  %first = select i1 %small, i32 0, i32 %gap
  br label %step
step:
  %place = phi i32 [%first, %entry], [%place.next, %step]
  %rest = phi i32 [%a, %entry], [%rest.next, %step]
  %found = phi i32 [0, %entry], [%found.next, %step]
  %part = shl i32 %b, %place
  %fits = icmp uge i32 %rest, %part
  %less = sub i32 %rest, %part
  %rest.next = select i1 %fits, i32 %less, i32 %rest
  %digit = zext i1 %fits to i32
  %twice = shl i32 %found, 1
  %found.next = or i32 %twice, %digit
  %place.next = sub i32 %place, 1
  %again = icmp sgt i32 %place, 0
  br i1 %again, label %step, label %done
done:
  ret i32 %found.next
}"""

_SIGNED_QUOTIENT = """i32 @signed_quotient(i32 %a, i32 %b) nounwind {
  %a.size = call i32 @llvm.abs.i32(i32 %a, i1 false)
  %b.size = call i32 @llvm.abs.i32(i32 %b, i1 false)
  %size = call i32 @unsigned_quotient(i32 %a.size, i32 %b.size)
  %signs = xor i32 %a, %b
  %differ = icmp slt i32 %signs, 0
  %negated = sub i32 0, %size
  %result = select i1 %differ, i32 %negated, i32 %size
  ret i32 %result
}"""

# With a zero, an infinity or a NaN, the quotient is `a` times 1, 0, infinity or NaN.
_FLOAT_QUOTIENT = f"""float @float_quotient(float %a, float %b) nounwind {{
entry:{_taken_apart("a")}{_taken_apart("b")}
  %unit = call float @llvm.copysign.f32(float 1.0, float %b)
  %signed = fmul float %a, %unit
  %ordinary = and i1 %a.ordinary, %b.ordinary
  br i1 %ordinary, label %step, label %special
special:
  %by.zero = fcmp oeq float %b, 0.0
  %by.infinity = fcmp oeq float %b.size, {_INFINITY}
  %factor.0 = select i1 %b.ordinary, float 1.0, float {_NAN}
  %factor.1 = select i1 %by.zero, float {_INFINITY}, float %factor.0
  %factor = select i1 %by.infinity, float 0.0, float %factor.1
  %product = fmul float %signed, %factor
  ret float %product
step:
  %count = phi i32 [0, %entry], [%count.next, %step]
  %rest = phi i32 [%a.digits, %entry], [%rest.next, %step]
  %found = phi i32 [0, %entry], [%digits, %step]
  %fits = icmp uge i32 %rest, %b.digits
  %less = sub i32 %rest, %b.digits
  %left = select i1 %fits, i32 %less, i32 %rest
  %rest.next = shl i32 %left, 1
  %digit = zext i1 %fits to i32
  %twice = shl i32 %found, 1
  %digits = or i32 %twice, %digit
  %count.next = add i32 %count, 1
  %again = icmp slt i32 %count.next, 27
  br i1 %again, label %step, label %done
done:
  %inexact = icmp ne i32 %left, 0
  %difference = sub i64 %a.exponent, %b.exponent
  %scale = sub i64 %difference, 27{_PUT_TOGETHER}
  %result = call float @llvm.copysign.f32(float %rounded, float %signed)
  ret float %result
}}"""

# The digits are shifted by 29 or 30, whichever leaves an even exponent.
_SQUARE_ROOT = f"""float @square_root(float %a) nounwind {{
entry:{_taken_apart("a")}
  %negative = fcmp olt float %a, 0.0
  %odd = and i64 %a.exponent, 1
  %by = sub i64 30, %odd
  %long = zext i32 %a.digits to i64
  %radicand = shl i64 %long, %by
  %ordinary = select i1 %negative, i1 false, i1 %a.ordinary
  br i1 %ordinary, label %step, label %special
special:
  %same = select i1 %negative, float {_NAN}, float %a
  ret float %same
step:
  %bit = phi i32 [u0x4000000, %entry], [%bit.next, %step]
  %found = phi i32 [0, %entry], [%digits, %step]
  %trial = or i32 %found, %bit
  %trial.long = zext i32 %trial to i64
  %square = mul i64 %trial.long, %trial.long
  %fits = icmp ule i64 %square, %radicand
  %digits = select i1 %fits, i32 %trial, i32 %found
  %bit.next = lshr i32 %bit, 1
  %again = icmp ne i32 %bit.next, 0
  br i1 %again, label %step, label %done
done:
  %root = zext i32 %digits to i64
  %back = mul i64 %root, %root
  %inexact = icmp ne i64 %back, %radicand
  %unbiased = sub i64 %a.exponent, {1023 + 23 + 2}
  %even = sub i64 %unbiased, %by
  %scale = ashr i64 %even, 1{_PUT_TOGETHER}
  ret float %rounded
}}"""

# From 2^23 on every float is whole, so adding that rounds to even.
_NEAREST = """float @nearest(float %a) nounwind {
  %size = call float @llvm.fabs.f32(float %a)
  %raised = fadd float %size, 8388608.0
  %whole = fsub float %raised, 8388608.0
  %signed = call float @llvm.copysign.f32(float %whole, float %a)
  %small = fcmp olt float %size, 8388608.0
  %result = select i1 %small, float %signed, float %a
  ret float %result
}"""

_DOWNWARD = """float @downward(float %a) nounwind {
  %whole = call float @nearest(float %a)
  %above = fcmp ogt float %whole, %a
  %below = fsub float %whole, 1.0
  %result = select i1 %above, float %below, float %whole
  ret float %result
}"""

_TOWARD_ZERO = """float @toward_zero(float %a) nounwind {
  %size = call float @llvm.fabs.f32(float %a)
  %whole = call float @downward(float %size)
  %result = call float @llvm.copysign.f32(float %whole, float %a)
  ret float %result
}"""

_ROUTINES = {
    (Ops.TRUNCDIV, "u"): ("unsigned_quotient", _UNSIGNED_QUOTIENT),
    (Ops.TRUNCDIV, "i"): ("signed_quotient", _SIGNED_QUOTIENT, _UNSIGNED_QUOTIENT),
    (Ops.DIV, "f"): ("float_quotient", _FLOAT_QUOTIENT),
    (Ops.SQRT, "f"): ("square_root", _SQUARE_ROOT),
    (Ops.ROUND, "f"): ("nearest", _NEAREST),
    (Ops.FLOOR, "f"): ("downward", _DOWNWARD, _NEAREST),
    (Ops.TRUNC, "f"): ("toward_zero", _TOWARD_ZERO, _DOWNWARD, _NEAREST),
}


def routine_for(op: Ops, kind: str) -> tuple[str, list[str]] | None:
    """The function that does `op` on a kind of dtype, and the definitions that it needs."""
    if (op, kind) not in _ROUTINES:
        return None
    name, *definitions = _ROUTINES[op, kind]
    return name, [*_DECLARATIONS, *(f"define internal {text}" for text in definitions)]
