"""PyTorch's state dicts in safetensors files, both ways. PyTorch itself is not needed."""

from deeplayer.interop.pytorch.errors import StateDictError
from deeplayer.interop.pytorch.files import read_state_dict
from deeplayer.interop.pytorch.loading import load_state_dict
from deeplayer.interop.pytorch.matching import match_names
from deeplayer.interop.pytorch.naming import Names
from deeplayer.interop.pytorch.saving import save_state_dict, state_dict

__all__ = [
    "Names",
    "StateDictError",
    "load_state_dict",
    "match_names",
    "read_state_dict",
    "save_state_dict",
    "state_dict",
]
