"""Builds a NIR shader from text, since Mesa can print NIR but not read it.

    shader workgroup=64 shared=0 scratch=0 arguments=4 images=0
    %0 = const 32 0x3f800000
    %1 = @load_shared 32x4 %0 align_mul=16      an intrinsic: bits x components, sources, indices
    %2 = channel %1 3
    %3 = fadd %0 %2                             any ALU operation, by Mesa's name
    if %4 ... endif, loop ... break ... endloop

An index is a number, or names in `mesa.ENUMS` joined by `|`. `arguments` counts constant registers.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Sequence

from tinygrad_qcom.compiler.mesa import ENUMS, SIZES, TABLES, inside, library, member

_IEEE = functools.reduce(operator.or_, (x for name, x in ENUMS.items() if "NAN_PRESERVE" in name))


@functools.cache
def _table(symbol: str, stride: int) -> dict[str, tuple[int, int]]:
    """The number and address of each row, by the name that it starts with."""
    start = ctypes.addressof(ctypes.c_char.in_dll(library(), symbol))
    rows = enumerate(range(start, start + TABLES[symbol] * stride, stride))
    return {(ctypes.c_char_p.from_address(x).value or b"").decode(): (i, x) for i, x in rows}


def _settings(words: Sequence[str]) -> dict[str, int]:
    return {
        key: sum(ENUMS[x] if x in ENUMS else int(x, 0) for x in value.split("|"))
        for key, value in (word.split("=") for word in words if "=" in word)
    }


class NIRBuilder:
    def __init__(self, source: str, options: int) -> None:
        header, *lines = (line.split() for line in source.splitlines() if line[:1] != "#")
        self.settings, self._mesa = _settings(header), library()
        self._memory = self._mesa.nir_builder_init_simple_shader(
            ENUMS["MESA_SHADER_COMPUTE"], options, b"kernel"
        )
        self._builder = ctypes.addressof(self._memory)
        self.shader: int = member(self._builder, "nir_builder.shader").value
        self._values: dict[str, int] = {}
        self._open: list[int] = []
        self._describe()
        for words in lines:
            if words[1:2] == ["="]:
                self._values[words[0]] = self._value(*words[2:])
            else:
                self._statement(*words)
        self._mesa.nir_validate_shader(self.shader, b"as built")
        self._mesa.nir_lower_reg_intrinsics_to_ssa(self.shader)
        function = member(self._builder, "nir_builder.impl").value
        self._mesa.nir_shader_gather_info(self.shader, function)
        member(self.shader, "nir_shader.info.num_images").value = self.settings["images"]

    def _describe(self) -> None:
        member(self._builder, "nir_builder.exact").value = True
        member(self._builder, "nir_builder.fp_fast_math").value = _IEEE
        # Without a rounding mode, a conversion from an integer would truncate.
        mode = _IEEE | ENUMS["FLOAT_CONTROLS_ROUNDING_MODE_RTE_FP32"]
        member(self.shader, "nir_shader.info.float_controls_execution_mode").value = mode
        member(self.shader, "nir_shader.info.shared_size").value = self.settings["shared"]
        member(self.shader, "nir_shader.scratch_size").value = self.settings["scratch"]
        for axis, size in enumerate((self.settings["workgroup"], 1, 1)):
            member(self.shader, "nir_shader.info.workgroup_size", axis).value = size

    def _insert(self, instruction: int) -> None:
        self._mesa.nir_builder_instr_insert(self._builder, instruction)

    def _statement(self, name: str, *words: str) -> None:
        mesa, builder = self._mesa, self._builder
        match name:
            case "if":
                self._open.append(mesa.nir_push_if(builder, self._values[words[0]]))
            case "endif":
                mesa.nir_pop_if(builder, self._open.pop())
            case "loop":
                self._open.append(mesa.nir_push_loop(builder))
            case "endloop":
                mesa.nir_pop_loop(builder, self._open.pop())
            case "break":
                self._insert(mesa.nir_jump_instr_create(self.shader, ENUMS["nir_jump_break"]))
            case _:
                self._intrinsic(name[1:], *words)

    def _value(self, name: str, *words: str) -> int:
        mesa, operations = self._mesa, _table("nir_op_infos", SIZES["nir_op_info"])
        if name[0] == "@":
            return self._intrinsic(name[1:], *words)
        if name == "const":
            instruction = mesa.nir_load_const_instr_create(self.shader, 1, int(words[0]))
            member(instruction, "nir_load_const_instr.value").value = int(words[1], 0)
            self._insert(instruction)
            return inside(instruction, "nir_load_const_instr.def")
        if name == "channel":
            vector = self._values[words[0]]
            instruction = mesa.nir_alu_instr_create(self.shader, operations["mov"][0])
            source, result = (inside(instruction, f"nir_alu_instr.{x}") for x in ("src", "def"))
            member(source, "nir_src.ssa").value = vector
            member(source, "nir_alu_src.swizzle").value = int(words[1])
            mesa.nir_def_init(instruction, result, 1, member(vector, "nir_def.bit_size").value)
            self._insert(instruction)
            return result
        sources = (ctypes.c_void_p * len(words))(*(self._values[x] for x in words))
        return mesa.nir_build_alu_src_arr(self._builder, operations[name][0], sources)

    def _intrinsic(self, name: str, shape: str, *words: str) -> int:
        number, info = _table("nir_intrinsic_infos", SIZES["nir_intrinsic_info"])[name]
        instruction = self._mesa.nir_intrinsic_instr_create(self.shader, number)
        bits, components = map(int, shape.split("x"))
        sources = [self._values[x] for x in words if x[0] == "%"]
        lengths = [
            member(info, "nir_intrinsic_info.src_components", i).value for i in range(len(sources))
        ]
        for position, value in enumerate(sources):
            source = inside(instruction, "nir_intrinsic_instr.src") + position * SIZES["nir_src"]
            member(source, "nir_src.ssa").value = value
        for key, value in _settings(words).items():
            index, _ = _table("nir_intrinsic_index_names", 8)[key]
            place = member(info, "nir_intrinsic_info.index_map", index).value
            if not place:
                raise KeyError(f"{name} has no index {key}")
            member(instruction, "nir_intrinsic_instr.const_index", place - 1).value = value
        result = inside(instruction, "nir_intrinsic_instr.def")
        if member(info, "nir_intrinsic_info.has_dest").value:
            self._mesa.nir_def_init(instruction, result, components, bits)
            lengths.append(member(info, "nir_intrinsic_info.dest_components").value)
        if 0 in lengths:  # which stands for any length
            member(instruction, "nir_intrinsic_instr.num_components").value = components
        if name == "decl_reg":
            self._mesa.nir_builder_instr_insert_at_top(self._builder, instruction)
        else:
            self._insert(instruction)
        return result
