"""Messages, one-sided access and collectives, through the node's Trunkline service.

A program that a launcher starts joins its ranked `Job`. One whose processes come and go opens an
`Endpoint` instead. `trunkline.torch` is the backend for `torch.distributed`.
"""

from . import errors
from ._endpoint import Endpoint, Job, Window
from ._group import Group
from ._native import Address, Departure, Handle, Status, __version__
from ._request import Request
from .errors import Error, Retry

__all__ = [
    "Address",
    "Departure",
    "Endpoint",
    "Error",
    "Group",
    "Handle",
    "Job",
    "Request",
    "Retry",
    "Status",
    "Window",
    "__version__",
    "errors",
]
