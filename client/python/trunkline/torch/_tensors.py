"""Passes tensors to the extension module, through contiguous copies where necessary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._native import Pointer
from ..errors import InvalidArgumentError

# What remains to be done once an operation has succeeded, in order.
Finalizers: TypeAlias = list[Callable[[], object]]

# Each dtype that can be reduced, with its `DLDataTypeCode`.
_TYPE_CODES = {
    **dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], 0),
    **dict.fromkeys([torch.uint8, torch.uint16, torch.uint32, torch.uint64], 1),
    **dict.fromkeys([torch.float16, torch.float32, torch.float64], 2),
    torch.bfloat16: 4,
    **dict.fromkeys([torch.complex32, torch.complex64, torch.complex128], 5),
    torch.bool: 6,
}
_DATATYPES = {dtype: (code, dtype.itemsize) for dtype, code in _TYPE_CODES.items()}
_OPAQUE_CODE = 3

# Keyed by integers, as the enumeration is slow to hash.
_OPERATOR_NAMES = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PREMUL_SUM.value: "premul_sum",
    ReduceOp.PRODUCT.value: "product",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}


def check_tensor(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise InvalidArgumentError(
            f"the trunkline backend supports only CPU tensors, but this one is on {tensor.device}; "
            "use a process group of another backend, such as nccl, for it"
        )
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(f"this operation does not support the layout {tensor.layout}")


def _is_flat(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds exactly its values, in order."""
    check_tensor(tensor)
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _build_pointer(tensor: Tensor) -> Pointer:
    datatype = _DATATYPES.get(tensor.dtype) or (_OPAQUE_CODE, tensor.element_size())
    return Pointer(tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes, datatype)


def _copy_flat(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def describe_input(tensor: Tensor) -> Pointer:
    return _build_pointer(tensor if _is_flat(tensor) else _copy_flat(tensor))


def describe_output(tensor: Tensor, finalizers: Finalizers) -> Pointer:
    """Describes a tensor that the operation writes, and may read."""
    if _is_flat(tensor):
        return _build_pointer(tensor)
    copy = _copy_flat(tensor)
    finalizers.append(lambda: tensor.copy_(copy))
    return _build_pointer(copy)


def check_blocks(name: str, tensors: Sequence[Tensor], count: int, dtype: torch.dtype) -> None:
    if len(tensors) != count:
        raise InvalidArgumentError(f"{name} has {len(tensors)} tensors for {count} ranks")
    for tensor in tensors:
        check_tensor(tensor)
        if tensor.dtype != dtype:
            raise InvalidArgumentError(f"{name} has a tensor of {tensor.dtype}, not of {dtype}")


def have_equal_sizes(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) <= 1


def share_storage(first: Tensor, second: Tensor) -> bool:
    return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def describe_outputs(tensors: Sequence[Tensor], finalizers: Finalizers) -> Pointer:
    """Describes one buffer whose consecutive blocks are then copied to `tensors`."""
    counts = [tensor.numel() for tensor in tensors]
    buffer = torch.empty(sum(counts), dtype=tensors[0].dtype, device="cpu")

    def copy_blocks() -> None:
        for tensor, block in zip(tensors, buffer.split(counts), strict=True):
            tensor.copy_(block.view(tensor.shape))

    finalizers.append(copy_blocks)
    return _build_pointer(buffer)


def get_operator_name(op: Any) -> str:
    """Returns the name of a `ReduceOp`. "avg" and "premul_sum" are not the library's own."""
    return _OPERATOR_NAMES[op.op.value]


def divide_in_place(tensor: Tensor, divisor: int) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.div_(divisor)
    else:
        tensor.div_(divisor, rounding_mode="trunc")
