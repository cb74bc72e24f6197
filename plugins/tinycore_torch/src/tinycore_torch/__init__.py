"""tinycore as a back end of PyTorch's compiler: `torch.compile(model, backend="tinycore")`."""

from tinycore_torch.compiler import backend
from tinycore_torch.partition import FallbackWarning

__all__ = ["FallbackWarning", "backend"]
