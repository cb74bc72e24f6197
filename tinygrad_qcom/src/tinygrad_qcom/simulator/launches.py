"""Reads a launch out of the registers and the loaded state, and refuses any that is incomplete."""

from __future__ import annotations

import numpy as np

from tinygrad_qcom.compiler.chips import TUNING_REGISTERS, Chip
from tinygrad_qcom.compiler.shader import CODE_UNIT
from tinygrad_qcom.driver.abi.registers import ENUMS, NO_REGISTER, REGISTERS, unpack
from tinygrad_qcom.simulator.isa.fibers import Dispatch
from tinygrad_qcom.simulator.memory import AddressSpace, Array, SimulatorError

_CHANNELS = {
    ENUMS["FMT6_16_16_16_16_FLOAT"]: np.float16,
    ENUMS["FMT6_32_32_32_32_FLOAT"]: np.float32,
}
_MOST_CONSTANTS = 256


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SimulatorError(complaint)


def fields_of(name: str, word: int) -> dict[str, int]:
    try:
        return unpack(name, int(word))
    except ValueError as error:
        raise SimulatorError(str(error)) from None


class ComputeState:
    """It lasts for one submission, since another context may run before the next."""

    def __init__(self, chip: Chip, space: AddressSpace) -> None:
        self._chip, self._space = chip, space
        self.registers: dict[int, int] = {}
        self.computing = False
        self.forget_loaded()

    def forget_loaded(self) -> None:
        self.constants = np.full(4 * _MOST_CONSTANTS, -1, np.int64)
        self.loaded: dict[str, tuple[int, int]] = {}
        """The address and count of the code, samplers, textures and storage that were loaded."""

    def value(self, name: str) -> int:
        offset, _, count = REGISTERS[name]
        try:
            return sum(self.registers[offset + i] << 32 * i for i in range(count))
        except KeyError:
            raise SimulatorError(f"a launch with {name} unset") from None

    def fields(self, name: str) -> dict[str, int]:
        return fields_of(name, self.value(name))

    def _table(self, what: str, base: str, count: int, words: int) -> Array:
        if not count:
            return np.empty((0, words), np.uint32)
        address = self.value(base)
        require(address % (4 * words) == 0, f"{base} is not aligned")
        require(self.loaded.get(what) == (address, count), f"{count} {what} at {base} not loaded")
        return self._space.words(address, count * words).reshape(count, words)

    def _texels(self, descriptor: Array) -> Array:
        layout, size, kind, high = (
            fields_of(f"A6XX_TEX_CONST_{i}", descriptor[i]) for i in (0, 1, 2, 5)
        )
        require(layout["FMT"] in _CHANNELS, f"unknown image format {layout['FMT']:#x}")
        require([layout[f"SWIZ_{x}"] for x in "XYZW"] == [0, 1, 2, 3], "unknown image swizzle")
        flat = kind["TYPE"] == ENUMS["A6XX_TEX_2D"] and high["DEPTH"] == 1
        require(flat and not descriptor[3] and not descriptor[6:].any(), "not a plain 2D image")
        address, pitch = high["BASE_HI"] << 32 | int(descriptor[4]), kind["PITCH"]
        require(address % 64 == pitch % 64 == 0, "an image's address or pitch is not aligned")
        channel, height, width = np.dtype(_CHANNELS[layout["FMT"]]), size["HEIGHT"], size["WIDTH"]
        texel = 4 * channel.itemsize
        require(0 < min(width, height) <= max(width, height) <= 16384, "an image of a bad size")
        require(width * texel <= pitch, "an image's rows overlap")
        memory = self._space.view(address, (height - 1) * pitch + width * texel)
        return np.ndarray((height, width, 4), channel, memory, 0, (pitch, texel, texel // 4))

    def _images(self, config: dict[str, int]) -> tuple[list[Array], list[Array]]:
        counts = self.value("SP_CS_TSIZE"), self.value("SP_CS_USIZE")
        require(counts == (config["NTEX"], config["NUAV"]), "SP_CS_CONFIG miscounts the images")
        require(config["NSAMP"] == config["NTEX"], "each texture needs a sampler")
        for sampler in self._table("samplers", "SP_CS_SAMPLER_BASE", config["NSAMP"], 4):
            mode = fields_of("A6XX_TEX_SAMP_0", sampler[0])
            border = mode["WRAP_S"] == mode["WRAP_T"] == ENUMS["A6XX_TEX_CLAMP_TO_BORDER"]
            plain = fields_of("A6XX_TEX_SAMP_1", sampler[1])["UNNORM_COORDS"]
            nearest = not (mode["XY_MAG"] or mode["XY_MIN"] or sampler[2:].any())
            require(border and plain and nearest, "a sampler that is not nearest with a border")
            colour = self._space.view(self.value("TPL1_CS_BORDER_COLOR_BASE"), 128)
            require(not colour.any(), "a border colour that is not zero")
            require(self.fields("TPL1_MODE_CNTL")["ISAMMODE"], "ISAMMODE is unset")
        textures = self._table("textures", "SP_CS_TEXMEMOBJ_BASE", config["NTEX"], 16)
        storage = self._table("images", "SP_CS_UAV_BASE", config["NUAV"], 16)
        return list(map(self._texels, textures)), list(map(self._texels, storage))

    def _private_bytes(self) -> int:
        each = self.fields("SP_CS_PVT_MEM_PARAM")["MEMSIZEPERITEM"]
        core = self.fields("SP_CS_PVT_MEM_SIZE")["TOTALPVTMEMSIZE"]
        stack = self.fields("SP_CS_PVT_MEM_STACK_OFFSET")["OFFSET"]
        require(min(core, stack) >= each * self._chip.fibers, "too little private memory")
        if each:
            self._space.view(self.value("SP_CS_PVT_MEM_BASE"), core * self._chip.cores)
        return each

    def _code(self) -> bytes:
        address, units = self.value("SP_CS_BASE"), self.value("SP_CS_INSTR_SIZE")
        require(address % CODE_UNIT == 0, "SP_CS_BASE is not aligned")
        require(self.value("SP_CS_PROGRAM_COUNTER_OFFSET") == 0, "the shader starts midway")
        cached = min(units, self._chip.cached_code)
        require(self.loaded.get("code") == (address, cached), "the shader was not loaded")
        if units > cached:
            require(self.value("SP_PS_INSTR_SIZE") == units, "SP_PS_INSTR_SIZE is another length")
        return self._space.view(address, units * CODE_UNIT).tobytes()

    def _workgroup(self, grid: tuple[int, int, int]) -> int:
        shape = self.fields("SP_CS_NDRANGE_0")
        items = shape["LOCALSIZEX"] + 1
        require(shape["LOCALSIZEY"] == shape["LOCALSIZEZ"] == 0, "a workgroup of several axes")
        ranges = [self.value(f"SP_CS_NDRANGE_{i}") for i in range(1, 7)]
        require(ranges == [grid[0] * items, 0, grid[1], 0, grid[2], 0], "NDRANGE is not the grid")
        require(all(self.value(f"SP_CS_KERNEL_GROUP_{x}") == 1 for x in "XYZ"), "bad KERNEL_GROUP")
        return items

    def dispatch(self, grid: tuple[int, int, int]) -> Dispatch:
        require(self.computing, "a launch without the marker RM6_COMPUTE")
        for name in TUNING_REGISTERS:
            self.value(name)
        config, control = self.fields("SP_CS_CONFIG"), self.fields("SP_CS_CNTL_0")
        constants, local = self.fields("SP_CS_CONST_CONFIG"), self.fields("SP_CS_CNTL_1")
        ids, waves = self.fields("SP_CS_CONST_CONFIG_0"), self.fields("SP_CS_WGE_CNTL")
        require(config["ENABLED"] and constants["ENABLED"], "the compute stage is not enabled")
        require(control["MERGEDREGS"], "half registers are not merged")
        require(self.fields("SP_MODE_CNTL")["CONSTANT_DEMOTION_ENABLE"], "constants not demoted")
        require(control["THREADSIZE"] == waves["THREADSIZE"], "two different wave sizes")
        others = ids["WGSIZECONSTID"], ids["WGOFFSETCONSTID"], waves["LINEARLOCALIDREGID"]
        require(set(others) == {NO_REGISTER}, "an unknown system value is asked for")
        room = (128, 192, 256, 0)[local["CONSTANTRAMMODE"]]
        require(constants["CONSTLEN"] <= room, "CONSTANTRAMMODE is too small")
        if self._chip.second_pipe:
            twins = ("HLSQ_CS_CTRL_REG1", "SP_CS_WIE_CNTL_0", "SP_CS_WIE_CNTL_1")
            require(list(map(self.fields, twins)) == [local, ids, waves], "twin registers differ")
        wave = 64 << waves["THREADSIZE"]
        registers = max(control["FULLREGFOOTPRINT"], -(-control["HALFREGFOOTPRINT"] // 2))
        require(registers * wave // 64 <= self._chip.registers, "a wave's registers do not fit")
        textures, storage = self._images(config)
        return Dispatch(
            self._code(),
            grid,
            self._workgroup(grid),
            wave,
            registers,
            self.constants[: 4 * constants["CONSTLEN"]],
            ids["LOCALIDREGID"],
            ids["WGIDCONSTID"],
            1024 * (local["SHARED_SIZE"] + 1 if local["SHARED_SIZE"] else 32),
            self._private_bytes(),
            textures,
            storage,
        )
