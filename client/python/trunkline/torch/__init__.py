"""The `torch.distributed` backend "trunkline", for CPU tensors.

`import torch` registers it, unless `TORCH_DEVICE_BACKEND_AUTOLOAD` is 0. Importing this module
always does.
"""

from .._torch_plugin import register_backend
from ._process_group import ProcessGroupTrunkline

__all__ = ["ProcessGroupTrunkline"]

register_backend()
