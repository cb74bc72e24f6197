"""A model's tensors by name, and the files that hold them."""

from tinycore.nn.state.dicts import get_parameters, get_state_dict, load_state_dict
from tinycore.nn.state.safetensors import safe_load, safe_load_metadata, safe_save
from tinycore.nn.state.torch_files import torch_load

__all__ = [
    "get_parameters",
    "get_state_dict",
    "load_state_dict",
    "safe_load",
    "safe_load_metadata",
    "safe_save",
    "torch_load",
]
