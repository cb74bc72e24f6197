"""A dma-buf as a Tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinycore import Device, Tensor, dtypes
from tinycore.backend import DeviceError, DType
from tinygrad_qcom.driver.device import AdrenoDevice, host_address


def from_dma_buf(
    fd: int,
    shape: Sequence[int],
    *,
    dtype: DType = dtypes.uint8,
    offset: int = 0,
    device: str | None = None,
) -> Tensor:
    """A tensor over the dma-buf `fd` from byte `offset` on, with no copy. `fd` may then be closed.

    A kernel sees what the buffer holds when it runs, so make one tensor for each of a camera's
    buffers, and keep it.
    """
    owner = Device[device or Device.DEFAULT]
    if not isinstance(owner, AdrenoDevice):
        raise DeviceError(f"{device or Device.DEFAULT} cannot take a dma-buf; DEV=QCOM can")
    whole, nbytes = owner.import_dma_buf(fd), math.prod(shape) * dtype.itemsize
    if not 0 <= offset <= whole.nbytes - nbytes:
        raise ValueError(
            f"{tuple(shape)} of {dtype.name} from byte {offset} on does not fit in the dma-buf's "
            f"{whole.nbytes} bytes"
        )
    return Tensor.from_blob(host_address(whole.view) + offset, shape, dtype=dtype, device=device)
