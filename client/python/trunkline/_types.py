"""Type aliases of the public interface."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

# Any C-contiguous object with the buffer protocol or DLPack. Before Python 3.12 the former has no
# method by which a type checker could recognize it.
Buffer: TypeAlias = Any
# (local offset, remote offset, length) in bytes: triples, or an array of 64-bit integers.
Ranges: TypeAlias = Iterable[Sequence[int]]
ReduceOp: TypeAlias = Literal["sum", "product", "min", "max", "band", "bor", "bxor"]
