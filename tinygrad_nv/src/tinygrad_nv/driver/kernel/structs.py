"""The structs that cross to the kernel driver, under their C names, for each supported release.

A `_gap` stands for a run of members that stay zero.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_int32, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

BRANCHES = (570, 575, 580, 590, 595)
"""The driver releases whose headers these were compared with."""


def _struct(name: str, /, **members: Any) -> Any:
    # Without slots, a misspelt member would be set on the Python object and silently lost.
    return type(name, (ctypes.Structure,), {"_fields_": list(members.items()), "__slots__": ()})


def _words(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, c_uint32)


_Uuid = c_uint8 * 16
_RANGE = {"base": c_uint64, "length": c_uint64}


class Structs:
    """The layouts of one branch of the driver."""

    def __init__(self, branch: int) -> None:
        self._escapes()
        self._objects(branch)
        self._controls(branch)
        self._unified_memory(branch)

    def _escapes(self) -> None:
        self.Version = _struct(
            "nv_ioctl_rm_api_version_t", **_words("cmd", "reply"), versionString=c_char * 64
        )
        self.Card = _struct(
            "nv_ioctl_card_info_t",
            valid=c_uint8,
            _gap=c_uint32 * 3,
            gpu_id=c_uint32,
            _gap2=c_uint64 * 4,
            minor_number=c_uint32,
            _gap3=c_uint8 * 10,
        )
        self.RegisterFile = _struct("nv_ioctl_register_fd_t", ctl_fd=c_int32)
        self.Free = _struct(
            "NVOS00_PARAMETERS", **_words("hRoot", "hObjectParent", "hObjectOld", "status")
        )
        self.Allocate = _struct(
            "NVOS21_PARAMETERS",
            **_words("hRoot", "hObjectParent", "hObjectNew", "hClass"),
            pAllocParms=c_uint64,
            **_words("paramsSize", "status"),
        )
        self.Control = _struct(
            "NVOS54_PARAMETERS",
            **_words("hClient", "hObject", "cmd", "flags"),
            params=c_uint64,
            **_words("paramsSize", "status"),
        )
        self.Map = _struct(
            "NVOS33_PARAMETERS",
            **_words("hClient", "hDevice", "hMemory"),
            offset=c_uint64,
            length=c_uint64,
            pLinearAddress=c_uint64,
            **_words("status", "flags"),
        )
        self.MapToFile = _struct("nv_ioctl_nvos33_parameters_with_fd", params=self.Map, fd=c_int32)

    def _objects(self, branch: int) -> None:
        self.Device = _struct(
            "NV0080_ALLOC_PARAMETERS",
            **_words("deviceId", "hClientShare"),
            _gap=c_uint64 * 5,
            vaMode=c_uint32,
        )
        self.Subdevice = _struct("NV2080_ALLOC_PARAMETERS", subDeviceId=c_uint32)
        self.AddressSpace = _struct(
            "NV_VASPACE_ALLOCATION_PARAMETERS",
            **_words("index", "flags"),
            vaSize=c_uint64,
            _gap=c_uint64 * 3,
            vaBase=c_uint64,
            _gap2=c_uint64 * (branch >= 580),
        )
        self.Memory = _struct(
            "NV_MEMORY_ALLOCATION_PARAMS",
            **_words("owner", "type", "flags"),
            _gap=c_uint32 * 3,
            **_words("attr", "attr2"),
            _gap2=c_uint64 * 4,
            size=c_uint64,
            alignment=c_uint64,
            _gap3=c_uint64 * 6,
        )
        self.ChannelGroup = _struct(
            "NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS",
            **_words("hObjectError", "hObjectEccError", "hVASpace", "engineType", "_gap"),
        )
        self.ContextShare = _struct(
            "NV_CTXSHARE_ALLOCATION_PARAMETERS", **_words("hVASpace", "flags", "subctxId")
        )
        self.Channel = _struct(
            "NV_CHANNEL_ALLOC_PARAMS",
            **_words("hObjectError", "hObjectBuffer"),
            gpFifoOffset=c_uint64,
            **_words("gpFifoEntries", "flags", "hContextShare", "hVASpace"),
            hUserdMemory=c_uint32 * 8,
            userdOffset=c_uint64 * 8,
            engineType=c_uint32,
            _gap=c_uint32 * 59,
        )
        self.ChannelControl = _struct(
            "Nvc46fControl", _gap=c_uint32 * 0x23, GPPut=c_uint32, _gap2=c_uint32 * 0x5C
        )
        self.Notification = _struct(
            "NvNotification", _gap=c_uint32 * 2, info32=c_uint32, info16=c_uint16, status=c_uint16
        )

    def _controls(self, branch: int) -> None:
        self.Identity = _struct(
            "NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS",
            **_words("gpuId", "gpuFlags", "deviceInstance", "subDeviceInstance"),
            _gap=c_uint32 * 4,
        )
        self.Classes = _struct(
            "NV0080_CTRL_GPU_GET_CLASSLIST_V2_PARAMS",
            numClasses=c_uint32,
            classList=c_uint32 * (200 if branch >= 580 else 100),
        )
        self.Name = _struct(
            "NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS",
            gpuNameStringFlags=c_uint32,
            gpuNameString=c_char * (64 if branch >= 595 else 128),
        )
        self.Uuid = _struct(
            "NV2080_CTRL_GPU_GET_GID_INFO_PARAMS",
            **_words("index", "flags", "length"),
            data=c_uint8 * 256,
        )
        self.Fact = _struct("NV2080_CTRL_GR_INFO", **_words("index", "data"))
        self.Facts = _struct(
            "NV2080_CTRL_GR_GET_INFO_PARAMS",
            grInfoListSize=c_uint32,
            grInfoList=c_uint64,
            _gap=c_uint64 * 2,
        )
        self.Token = _struct(
            "NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS", workSubmitToken=c_uint32
        )
        self.Schedule = _struct(
            "NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS",
            bEnable=c_uint8,
            _gap=c_uint8 * (2 if branch >= 575 else 1),
        )

    def _unified_memory(self, branch: int) -> None:
        owner = {"rmCtrlFd": c_int32, "hClient": c_uint32}
        status = {"rmStatus": c_uint32}
        self.Initialize = _struct("UVM_INITIALIZE_PARAMS", flags=c_uint64, **status)
        self.HoldProcess = _struct("UVM_MM_INITIALIZE_PARAMS", uvmFd=c_int32, **status)
        self.RegisterGPU = _struct(
            "UVM_REGISTER_GPU_PARAMS",
            gpu_uuid=_Uuid,
            _gap=c_uint32 * 2,
            **owner,
            hSmcPartRef=c_uint32,
            **status,
        )
        self.RegisterSpace = _struct(
            "UVM_REGISTER_GPU_VASPACE_PARAMS", gpuUuid=_Uuid, **owner, hVaSpace=c_uint32, **status
        )
        self.RegisterChannel = _struct(
            "UVM_REGISTER_CHANNEL_PARAMS",
            gpuUuid=_Uuid,
            **owner,
            hChannel=c_uint32,
            **_RANGE,
            **status,
        )
        self.CreateRange = _struct("UVM_CREATE_EXTERNAL_RANGE_PARAMS", **_RANGE, **status)
        self.Attributes = _struct(
            "UvmGpuMappingAttributes", gpuUuid=_Uuid, gpuMappingType=c_uint32, _gap=c_uint32 * 4
        )
        self.MapRange = _struct(
            "UVM_MAP_EXTERNAL_ALLOCATION_PARAMS",
            **_RANGE,
            offset=c_uint64,
            perGpuAttributes=self.Attributes * 256,
            gpuAttributesCount=c_uint64,
            **owner,
            hMemory=c_uint32,
            **status,
        )
        extent = {"base": c_uint64} if branch >= 590 else _RANGE
        self.FreeRange = _struct("UVM_FREE_PARAMS", **extent, **status)
