"""ATen's operators as Tensor expressions. Importing a module here adds its own to the table."""

from tinycore_torch.operators import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    normalization,
    products,
    reductions,
    shapes,
)
from tinycore_torch.operators.table import LOWERINGS, Check, collecting_checks, lower

__all__ = ["LOWERINGS", "Check", "collecting_checks", "lower"]
