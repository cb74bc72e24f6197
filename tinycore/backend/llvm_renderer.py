"""Renders a linear kernel as LLVM IR. A target's subclass supplies the function around the body."""

from __future__ import annotations

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from tinycore.codegen.linearize import LinearKernel, Loop
from tinycore.ir.dtype import DType, Scalar, dtypes
from tinycore.ir.numbers import saturation_type
from tinycore.ir.ops import Ops
from tinycore.ir.target import REQUIRED_OPS
from tinycore.ir.uop import UOp

LLVM_OPS = REQUIRED_OPS | {Ops.MULADD}

_FLOAT_TYPES = {dtypes.float16: "half", dtypes.float32: "float", dtypes.float64: "double"}
# For floats, signed integers, and unsigned integers and bools.
_INSTRUCTIONS = {
    Ops.ADD: ("fadd", "add", "add"),
    Ops.SUB: ("fsub", "sub", "sub"),
    Ops.MUL: ("fmul", "mul", "mul"),
    Ops.DIV: ("fdiv", "", ""),
    Ops.TRUNCDIV: ("", "sdiv", "udiv"),
    Ops.TRUNCMOD: ("", "srem", "urem"),
    Ops.AND: ("", "and", "and"),
    Ops.OR: ("", "or", "or"),
    Ops.XOR: ("", "xor", "xor"),
    Ops.SHL: ("", "shl", "shl"),
    Ops.SHR: ("", "ashr", "lshr"),
    Ops.CMPLT: ("fcmp olt", "icmp slt", "icmp ult"),
    Ops.CMPLE: ("fcmp ole", "icmp sle", "icmp ule"),
    Ops.CMPEQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Ops.CMPNE: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    Ops.ABS: ("fabs", "", ""),
    Ops.SQRT: ("sqrt", "", ""),
    Ops.FLOOR: ("floor", "", ""),
    Ops.TRUNC: ("trunc", "", ""),
    Ops.ROUND: ("roundeven", "", ""),
    Ops.MULADD: ("fmuladd", "", ""),
    Ops.MAX: ("", "smax", "umax"),
    Ops.MIN: ("", "smin", "umin"),
}
_BOOL_FORMS = {Ops.ADD: Ops.OR, Ops.MAX: Ops.OR, Ops.MUL: Ops.AND, Ops.MIN: Ops.AND}


def llvm_type(dtype: DType) -> str:
    scalar = "i1" if dtype.kind == "b" else _FLOAT_TYPES.get(dtype.scalar, f"i{dtype.bits}")
    return scalar if dtype.lanes == 1 else f"<{dtype.lanes} x {scalar}>"


def _suffix(dtype: DType) -> str:
    scalar = "i1" if dtype.kind == "b" else f"{'f' if dtype.kind == 'f' else 'i'}{dtype.bits}"
    return scalar if dtype.lanes == 1 else f"v{dtype.lanes}{scalar}"


def _literal(value: Scalar, dtype: DType) -> str:
    if dtype.lanes > 1:
        return f"splat ({llvm_type(dtype.scalar)} {_literal(value, dtype.scalar)})"
    if dtype is dtypes.float16:
        return f"0xH{np.float16(value).view(np.uint16):04X}"
    if dtype.kind == "f":
        return f"0x{struct.pack('>d', value).hex().upper()}"
    return str(bool(value)).lower() if dtype.kind == "b" else str(int(value))


def _vector(dtype: DType, values: Iterable[int]) -> str:
    return f"<{', '.join(f'{llvm_type(dtype.scalar)} {value}' for value in values)}>"


class _Value:
    """An SSA value. It prints with its type, as most operands are written."""

    def __init__(self, dtype: DType, name: str) -> None:
        self.dtype, self.name = dtype, name

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype)} {self.name}"


def _constant(value: Scalar, dtype: DType) -> _Value:
    return _Value(dtype, _literal(value, dtype))


def _in_memory(dtype: DType) -> DType:
    return dtypes.uint8.vec(dtype.lanes) if dtype.kind == "b" else dtype


class LLVMRenderer(ABC):
    """Renders one kernel. Buffers are addressed with no assumption about their alignment."""

    def __init__(self, kernel: LinearKernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self._values: dict[UOp, _Value] = {}
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._block = "entry"
        self._dummy_bytes: dict[str, int] = {}

    @abstractmethod
    def argument(self, node: UOp) -> str:
        """Emit what reads a PARAM, SCRATCH, VARIABLE or launch RANGE, and return its name."""

    @abstractmethod
    def function(self, body: str) -> str:
        """The definition of the kernel's function, around its `body`."""

    def float_dot(self, a: str, b: str, total: str, lanes: int) -> str:
        """Emit a DOT into `lanes` floats. Only a target that lists such a `Dot` needs this."""
        raise NotImplementedError(f"{type(self).__name__} has no dot product of floats")

    def word_dot(self, kinds: tuple[str, str], a: str, b: str, total: str, lanes: int) -> str:
        """Emit a DOT of words. Only a target whose schedule uses `in_words` needs this."""
        raise NotImplementedError(f"{type(self).__name__} has no dot product of words")

    def before_loop(self, loop: Loop) -> None:  # noqa: B027
        """Emit anything that should come just before `loop`."""

    def native(self, node: UOp) -> str | None:
        """Emit a node in the target's own way, and return its name or "". None declines."""
        return None

    def carried_type(self, dtype: DType) -> str:
        """The type of a loop's carry, for a target that holds some values in another form."""
        return llvm_type(dtype)

    def value(self, node: UOp) -> str:
        """The name of a value that has been rendered."""
        return self._values[node].name

    def compute(self, op: Ops, dtype: DType, *operands: tuple[DType, str]) -> str:
        """Emit a CAST or an arithmetic op on values, given by type and name, that are no nodes."""
        values = [_Value(*operand) for operand in operands]
        if op is Ops.CAST:
            return self._cast(values[0], dtype).name
        return self._arithmetic(op, dtype, *values).name

    def declare(self, declaration: str) -> None:
        """Add a line, once, outside the function."""
        self._declarations[declaration] = None

    def emit(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def render(self) -> str:
        for loop in self.kernel.grid + self.kernel.workgroup:
            self._values[loop] = _Value(loop.dtype, self.argument(loop))
        self._render_block(self.kernel.body)
        if nbytes := self._dummy_bytes.get("%spare"):
            self.lines.insert(0, f"  %spare = alloca [{nbytes} x i8]")
        if nbytes := self._dummy_bytes.get("@zeros"):
            self._declarations[
                f"@zeros = private constant [{nbytes} x i8] zeroinitializer, align 64"
            ] = None
        body = "\n".join(["entry:", *self.lines, "  ret void"])
        return "\n".join([self.function(body), *self._declarations, ""])

    # Building blocks.

    def _op(self, dtype: DType, instruction: str) -> _Value:
        return _Value(dtype, self.emit(instruction))

    def _call(self, dtype: DType | None, name: str, *arguments: object) -> _Value:
        result = "void" if dtype is None else llvm_type(dtype)
        call = f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"
        types = (
            llvm_type(x.dtype) if isinstance(x, _Value) else str(x).split(" align")[0]
            for x in arguments
        )
        self._declarations[f"declare {result} @llvm.{name}({', '.join(types)})"] = None
        if dtype is None:
            self.lines.append(f"  {call}")
            return _Value(dtypes.bool, "")
        return self._op(dtype, call)

    def _select(self, condition: _Value, a: _Value, b: _Value) -> _Value:
        return self._op(a.dtype, f"select {condition}, {a}, {b}")

    def _shuffle(self, a: _Value, b: _Value, picks: tuple[int, ...]) -> _Value:
        dtype = a.dtype.vec(len(picks))
        if len(picks) == 1:
            source, lane = (a, b)[picks[0] // a.dtype.lanes], picks[0] % a.dtype.lanes
            return self._op(dtype, f"extractelement {source}, i32 {lane}")
        mask = dtypes.int32.vec(len(picks))
        return self._op(dtype, f"shufflevector {a}, {b}, {llvm_type(mask)} {_vector(mask, picks)}")

    def _broadcast(self, x: _Value, lanes: int) -> _Value:
        if x.dtype.lanes == lanes:
            return x
        dtype = x.dtype.vec(lanes)
        first = self._op(dtype, f"insertelement {llvm_type(dtype)} poison, {x}, i32 0")
        return self._op(dtype, f"shufflevector {first}, {first}, <{lanes} x i32> zeroinitializer")

    # Arithmetic.

    def _float_extreme(self, op: Ops, a: _Value, b: _Value, b_is_number: bool) -> _Value:
        """The compare and select become one max or min instruction, which gives `a` on a NaN."""
        flags = dtypes.bool.vec(a.dtype.lanes)
        b_wins = self._op(flags, f"fcmp {'ogt' if op is Ops.MAX else 'olt'} {b}, {a.name}")
        best = self._select(b_wins, b, a)
        return (
            best
            if b_is_number
            else self._select(self._op(flags, f"fcmp uno {b}, {b.name}"), b, best)
        )

    def _arithmetic(self, op: Ops, dtype: DType, *operands: _Value) -> _Value:
        x = operands[0]
        column = {"f": 0, "i": 1}.get(x.dtype.kind, 2)
        op = _BOOL_FORMS.get(op, op) if x.dtype.kind == "b" else op
        if op is Ops.DIV and dtype.lanes > 1:
            # LLVM 22 takes lanes of 0 / 0 for zeros, and drops a later select that would zero them.
            quotient = self._op(dtype, f"fdiv {x}, {operands[1].name}")
            return self._call(dtype, f"arithmetic.fence.{_suffix(dtype)}", quotient)
        if op in _INSTRUCTIONS:
            return self._op(dtype, f"{_INSTRUCTIONS[op][column]} {x}, {operands[1].name}")
        if op is Ops.NEG:
            return self._op(
                dtype, f"sub {_constant(0, dtype)}, {x.name}" if column else f"fneg {x}"
            )
        if intrinsic := _INTRINSICS[op][column]:
            return self._call(dtype, f"{intrinsic}.{_suffix(dtype)}", *operands)
        if op in (Ops.MAX, Ops.MIN):
            return self._float_extreme(op, x, operands[1], b_is_number=False)
        if op is Ops.MULADD:
            product = self._arithmetic(Ops.MUL, dtype, *operands[:2])
            return self._arithmetic(Ops.ADD, dtype, product, operands[2])
        if op is Ops.ABS and column == 1:
            return self._call(dtype, f"abs.{_suffix(dtype)}", x, _constant(False, dtypes.bool))
        return x  # an integer is whole already, and an unsigned one is not negative

    def _float_to_integer(self, x: _Value, dtype: DType) -> _Value:
        """LLVM's own saturating cast is done a lane at a time on x86."""
        wide, flags = saturation_type(dtype).vec(dtype.lanes), dtypes.bool.vec(dtype.lanes)
        result = self._op(
            wide, f"{'fptosi' if wide.kind == 'i' else 'fptoui'} {x} to {llvm_type(wide)}"
        )
        for test, limit, answer in (
            ("oge", wide.max + 1, wide.max),
            ("ole", wide.min, wide.min),
            ("uno", 0, 0),
        ):
            beyond = self._op(flags, f"fcmp {test} {x}, {_literal(float(limit), x.dtype)}")
            result = self._select(beyond, _constant(answer, wide), result)
        return self._cast(result, dtype)

    def _cast(self, x: _Value, dtype: DType) -> _Value:
        old = x.dtype
        if llvm_type(old) == llvm_type(dtype):
            return _Value(dtype, x.name)
        if dtype.kind == "b":
            return self._arithmetic(Ops.CMPNE, dtype, x, _constant(0, old))
        if old.kind == "f" and dtype.kind != "f":
            return self._float_to_integer(x, dtype)
        if old.kind == "f":
            instruction = "fpext" if dtype.bits > old.bits else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        else:
            instruction = (
                "trunc" if dtype.bits < old.bits else "sext" if old.kind == "i" else "zext"
            )
        return self._op(dtype, f"{instruction} {x} to {llvm_type(dtype)}")

    def _horizontal(self, op: Ops, x: _Value) -> _Value:
        """Halve the vector until one lane is left. An odd lane out joins at the end."""
        left_over = []
        while (lanes := x.dtype.lanes) > 1:
            half = lanes // 2
            if lanes % 2:
                left_over.append(self._shuffle(x, x, (lanes - 1,)))
            low, high = (self._shuffle(x, x, tuple(range(at, at + half))) for at in (0, half))
            x = self._arithmetic(op, low.dtype, low, high)
        for lane in left_over:
            x = self._arithmetic(op, x.dtype, x, lane)
        return x

    def _dot(self, a: _Value, b: _Value, total: _Value) -> _Value:
        dtype, lanes = total.dtype, a.dtype.lanes
        if dtype.kind == "f":
            return _Value(dtype, self.float_dot(a.name, b.name, total.name, dtype.lanes))
        wide = dtype.vec(lanes)
        products = self._arithmetic(Ops.MUL, wide, self._cast(a, wide), self._cast(b, wide))
        if lanes > 2 * dtype.lanes:
            name = f"vector.partial.reduce.add.{_suffix(dtype)}.{_suffix(wide)}"
            return self._call(dtype, name, total, products)
        # x86 matches this form, and no other, to its multiply-and-add of pairs.
        even, odd = (self._shuffle(products, products, tuple(range(at, lanes, 2))) for at in (0, 1))
        return self._arithmetic(Ops.ADD, dtype, total, self._arithmetic(Ops.ADD, dtype, even, odd))

    # Memory.

    def _pointer(self, node: UOp, position: _Value) -> str:
        buffer = self._values[node.src[0]]
        element = llvm_type(_in_memory(buffer.dtype))
        return self.emit(f"getelementptr {element}, ptr {buffer.name}, {position}")

    def _guarded_pointer(self, node: UOp, position: _Value, mask: _Value, dtype: DType) -> str:
        """Where a scalar mask is off, it points at zeros or at spare bytes, to save a branch."""
        pointer = self._pointer(node, position)
        if _is_true(node.src[-1]):
            return pointer
        other = "@zeros" if node.op is Ops.LOAD else "%spare"
        self._dummy_bytes[other] = max(
            self._dummy_bytes.get(other, 0), dtype.itemsize * dtype.lanes
        )
        return self.emit(f"select {mask}, ptr {pointer}, ptr {other}")

    def _opaque(self, mask: _Value, node: UOp) -> _Value:
        """LLVM 22 drops the mask of an x86 load if it knows some lanes and others are unused."""
        never = self._op(dtypes.bool, f"icmp eq ptr {self._values[node.src[0]].name}, null")
        return self._arithmetic(Ops.XOR, mask.dtype, mask, self._broadcast(never, mask.dtype.lanes))

    def _load(self, node: UOp, position: _Value, mask: _Value) -> _Value:
        dtype, lanes = _in_memory(node.dtype), node.dtype.lanes
        zero, suffix = _constant(0, dtype), _suffix(dtype)
        if position.dtype.lanes > 1:
            # Lanes that are off read element 0: without hardware gathers, a mask means branches.
            masked = not _is_true(node.src[2])
            if masked:
                position = self._select(mask, position, _constant(0, position.dtype))
            pointers = f"<{lanes} x ptr> align 1 {self._pointer(node, position)}"
            everywhere = _constant(True, dtypes.bool.vec(lanes))
            value = self._call(
                dtype, f"masked.gather.{suffix}.v{lanes}p0", pointers, everywhere, zero
            )
            value = self._select(mask, value, zero) if masked else value
        elif mask.dtype.lanes > 1:
            pointer = f"ptr align 1 {self._pointer(node, position)}"
            value = self._call(
                dtype, f"masked.load.{suffix}.p0", pointer, self._opaque(mask, node), zero
            )
        else:
            pointer = self._guarded_pointer(node, position, mask, dtype)
            value = self._op(dtype, f"load {llvm_type(dtype)}, ptr {pointer}, align 1")
        return self._cast(value, node.dtype)

    def _store(self, node: UOp, position: _Value, value: _Value, mask: _Value) -> None:
        value = self._cast(value, _in_memory(value.dtype))
        lanes, suffix = value.dtype.lanes, _suffix(value.dtype)
        if position.dtype.lanes > 1:
            pointers = f"<{lanes} x ptr> align 1 {self._pointer(node, position)}"
            mask = self._broadcast(mask, lanes)
            self._call(None, f"masked.scatter.{suffix}.v{lanes}p0", value, pointers, mask)
        elif mask.dtype.lanes > 1:
            pointer = f"ptr align 1 {self._pointer(node, position)}"
            self._call(None, f"masked.store.{suffix}.p0", value, pointer, mask)
        else:
            pointer = self._guarded_pointer(node, position, mask, value.dtype)
            self.lines.append(f"  store {value}, ptr {pointer}, align 1")

    # Structure.

    def _instruction(self, node: UOp) -> _Value:
        op, dtype = node.op, node.dtype
        if op is Ops.CONST:
            return _constant(node.arg, dtype)
        if op in (Ops.PARAM, Ops.SCRATCH, Ops.SHARED, Ops.VARIABLE):
            return _Value(dtype, self.argument(node))
        if op in (Ops.AFTER, Ops.RESULT):
            return self._values[node.src[0]]
        operands = [self._values[src] for src in node.src]
        x = operands[0]
        match op:
            case Ops.LOAD:
                return self._load(node, *operands[1:])
            case Ops.STORE:
                self._store(node, *operands[1:])
                return x
            case Ops.PREFETCH:
                # For reading, into the second-level cache, as data.
                kind = (_constant(number, dtypes.int32) for number in (0, 2, 1))
                pointer = f"ptr align 1 {self._pointer(node, operands[1])}"
                return self._call(None, "prefetch.p0", pointer, *kind)
            case Ops.CAST:
                return self._cast(x, dtype)
            case Ops.BITCAST:
                x = self._cast(x, _in_memory(x.dtype))
                bits = self._op(_in_memory(dtype), f"bitcast {x} to {llvm_type(_in_memory(dtype))}")
                return self._cast(bits, dtype)
            case Ops.WHERE:
                return self._select(*operands)
            case Ops.BROADCAST:
                return self._broadcast(x, dtype.lanes)
            case Ops.RAMP:
                steps = _Value(dtype, _vector(dtype, (node.arg * i for i in range(dtype.lanes))))
                if x.name == "0":
                    return steps
                return self._arithmetic(Ops.ADD, dtype, self._broadcast(x, dtype.lanes), steps)
            case Ops.PACK:
                x = _Value(dtype, "poison")
                for lane, scalar in enumerate(operands):
                    x = self._op(dtype, f"insertelement {x}, {scalar}, i32 {lane}")
                return x
            case Ops.SHUFFLE:
                return self._shuffle(x, operands[1], node.arg)
            case Ops.DOT if isinstance(node.arg, tuple):
                a, b, total = (operand.name for operand in operands)
                return _Value(dtype, self.word_dot(node.arg, a, b, total, dtype.lanes))
            case Ops.DOT:
                return self._dot(*operands)
            case Ops.HORIZONTAL:
                return self._horizontal(node.arg, x)
            case Ops.MAX | Ops.MIN if dtype.kind == "f" and node.src[1].op is Ops.CONST:
                return self._float_extreme(op, x, operands[1], node.src[1].arg == node.src[1].arg)
        return self._arithmetic(op, dtype, *operands)

    def _label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self._block = name

    def _render_loop(self, loop: Loop) -> None:
        name, counter = f"loop{next(self._numbers)}", loop.range.dtype
        size, before = self._values[loop.range.src[0]], self._block
        starts = [self._values[carry.src[0]] for carry, _ in loop.updates]
        self.before_loop(loop)
        always_enters = loop.range.src[0].op is Ops.CONST and loop.range.src[0].arg > 0
        if always_enters:
            self.lines.append(f"  br label %{name}")
        else:
            enters = self.emit(f"icmp sgt {size}, 0")
            self.lines.append(f"  br i1 {enters}, label %{name}, label %{name}.done")
        self._label(name)
        phis_at = len(self.lines)
        changing = [loop.range, *(carry for carry, _ in loop.updates)]
        for number, node in enumerate(changing):
            self._values[node] = _Value(node.dtype, f"%{name}.{number}")
        self._render_block(loop.body)
        following = self._op(counter, f"add nuw nsw {self._values[loop.range]}, 1")
        again = self.emit(f"icmp slt {following}, {size.name}")
        self.lines.append(f"  br i1 {again}, label %{name}, label %{name}.done")
        nexts = [following, *(self._values[value] for _, value in loop.updates)]
        phis = [
            f"phi {self.carried_type(new.dtype)} "
            f"[{start.name}, %{before}], [{new.name}, %{self._block}]"
            for start, new in zip([_constant(0, counter), *starts], nexts)
        ]
        self.lines[phis_at:phis_at] = [f"  %{name}.{i} = {phi}" for i, phi in enumerate(phis)]
        self._label(f"{name}.done")
        for carry, phi, last in zip(changing[1:], phis[1:], nexts[1:]):
            self._values[carry] = last if always_enters else self._op(carry.dtype, phi)

    def _render_block(self, block: Iterable[UOp | Loop]) -> None:
        for item in block:
            if isinstance(item, Loop):
                self._render_loop(item)
            elif (name := self.native(item)) is not None:
                self._values[item] = _Value(item.dtype, name)
            else:
                self._values[item] = self._instruction(item)


def _is_true(mask: UOp) -> bool:
    return mask.op is Ops.CONST and mask.arg
