"""Asks a tensor for its DLPack capsule, for the extension module."""

import contextlib
import functools
import sys
import weakref
from typing import Any

# The methods of a storage through which `share_memory_` and PyTorch's queues free its memory.
_SHARING_METHOD_NAMES = ["_share_fd_cpu_", "_share_filename_cpu_"]


class _StorageLock:
    """Keeps a PyTorch storage from moving to shared memory, for as long as it exists."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        locks = vars(storage).setdefault("_trunkline_locks", weakref.WeakSet())
        locks.add(self)
        for name in _SHARING_METHOD_NAMES:
            setattr(storage, name, functools.partial(_share_storage, weakref.ref(storage), name))


def _share_storage(reference: weakref.ref[Any], method_name: str) -> Any:
    storage: Any = reference()
    if storage._trunkline_locks and not storage.is_shared():
        raise BufferError("the tensor cannot move to shared memory while it is in use by Trunkline")
    return getattr(type(storage), method_name)(storage)


def export_capsule(tensor: Any) -> tuple[object, _StorageLock | None]:
    """Returns the capsule and any lock. Both must be held while the memory is in use."""
    torch, lock = sys.modules.get("torch"), None
    if torch is not None and isinstance(tensor, torch.Tensor):
        tensor = tensor.detach()
        storage = tensor.untyped_storage()
        if tensor.is_contiguous() and tensor.nbytes > storage.nbytes():
            raise BufferError(
                f"the tensor has {tensor.nbytes} bytes, its storage {storage.nbytes()}"
            )
        if tensor.is_cpu and storage.resizable():
            # A capsule does not keep `resize_` from freeing the memory, but an export to NumPy
            # makes the storage fixed. It fails only if NumPy is missing.
            with contextlib.suppress(RuntimeError):
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        lock = _StorageLock(storage)
    try:
        return tensor.__dlpack__(max_version=(1, 0), copy=False), lock
    except TypeError:
        return tensor.__dlpack__(), lock
