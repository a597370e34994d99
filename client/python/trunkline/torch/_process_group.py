"""The process group. Each is a Trunkline job of its own, so groups progress independently."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from .. import _native
from .._endpoint import close_unreferenced
from .._torch_plugin import BACKEND_NAME
from ..errors import InvalidArgumentError, OperationTimeoutError, PeerError
from ._bootstrap import join_job
from ._completion import current_thread
from ._tensors import (
    Finalizers,
    check_blocks,
    check_tensor,
    concatenate,
    describe_input,
    describe_output,
    describe_outputs,
    divide_in_place,
    get_operator_name,
    have_equal_sizes,
    share_storage,
)
from ._work import CompletedWork, GroupContext, MessageWork, Work

Request: TypeAlias = "_native.Request[Any]"
Method: TypeAlias = Callable[..., Any]
# A rank, and the tensor that it uses if it is this one.
RankAndTensor: TypeAlias = tuple[int, Tensor | None]

_COMPLETED_WORK = CompletedWork()
# From this size, a collective for each tensor of a list is faster than copying them to one buffer.
_MIN_SEPARATE_BLOCK_BYTES = 1 << 20
_TAG_MASK = 2**32 - 1
_ZERO_TIME = timedelta(0)


def _declare_operation(name: str) -> Callable[[Method], Method]:
    """Orders a method's calls from callbacks, and records them in the profiler as `name`."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if current_thread.pool is not None:
                current_thread.pool.wait_for_earlier_callbacks(arguments[0]._context.timeout)
            if not profiler._is_profiler_enabled:
                return method(*arguments, **keywords)
            with profiler.record_function(f"{BACKEND_NAME}:{name}"):
                return method(*arguments, **keywords)

        return call

    return decorate


def _build_options(options_type: type, **fields: Any) -> Any:
    """Builds the options of a call that passed them as separate arguments."""
    options = options_type()
    for name, value in fields.items():
        if value is not None:
            setattr(options, name, value)
    return options


def _get_only_item(name: str, items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"{name} must have one entry, but has {len(items)}")
    return items[0]


def _count_elements(tensor: Tensor, split_sizes: Sequence[int], rank_count: int) -> list[int]:
    """Converts split sizes along dimension 0 to counts of elements."""
    row_count = tensor.size(0)
    sizes = split_sizes or [row_count // rank_count] * rank_count
    if len(sizes) != rank_count or sum(sizes) != row_count or min(sizes) < 0:
        raise InvalidArgumentError(
            f"split sizes {list(sizes)} do not divide {row_count} rows among {rank_count} ranks"
        )
    return [size * math.prod(tensor.shape[1:]) for size in sizes]


def _close_group(endpoint: _native.Endpoint, context: GroupContext) -> None:
    close_unreferenced(endpoint)
    context.completion_threads.stop_threads()


class ProcessGroupTrunkline(dist.ProcessGroup):
    """What `init_process_group("trunkline")` and `new_group` create."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int] = (),
    ) -> None:
        super().__init__(rank, size)
        self._store = store
        self._monitored_barrier_count = 0
        self._name = self._description = ""
        self._endpoint = join_job(store, rank, size, timeout.total_seconds())
        self._context = GroupContext(self._endpoint, global_ranks, timeout.total_seconds())
        world = self._endpoint.get_world()
        assert world is not None
        self._world = world
        self._finalizer = weakref.finalize(self, _close_group, self._endpoint, self._context)

    # PyTorch keeps a group's name and devices in its C++ backends, of which this group has none.

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def _get_backend_name(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def set_timeout(self, timeout: timedelta) -> None:
        self._context.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._finalizer()

    def abort(self) -> None:
        self._endpoint.abort("the process group was aborted")

    def _get_timeout(self, opts: Any) -> float:
        timeout = opts.timeout
        return float(timeout.total_seconds()) if timeout > _ZERO_TIME else self._context.timeout

    def _build_work(
        self, opts: Any, requests: list[Request], outputs: list[Tensor], finalizers: Finalizers
    ) -> dist.Work:
        if not opts.asyncOp:
            self._context.complete_requests(requests, finalizers)
            return _COMPLETED_WORK
        work = Work(self._context, requests, outputs, finalizers)
        if finalizers:
            # The outputs must be complete even if nobody waits for this work.
            self._context.unfinalized_works[work] = None
            work.get_future()
        elif requests:
            requests[-1].move_to_background()
        return work

    def _select_operator(self, opts: Any, output: Tensor | None, finalizers: Finalizers) -> str:
        """Call this after `describe_output`, as an average is divided last."""
        name = get_operator_name(opts.reduceOp)
        if name == "avg" and output is not None:
            finalizers.append(lambda: divide_in_place(output, self._world.size))
        return "sum" if name in ("avg", "premul_sum") else name

    @staticmethod
    def _scale_input(opts: Any, tensor: Tensor) -> Tensor:
        if get_operator_name(opts.reduceOp) != "premul_sum":
            return tensor
        return (tensor.detach() * opts.reduceOp.factor).to(tensor.dtype)

    def _start_allreduce(self, tensor: Tensor, opts: Any, finalizers: Finalizers) -> Request:
        name = get_operator_name(opts.reduceOp)
        if name == "premul_sum":
            tensor.detach().copy_(self._scale_input(opts, tensor))
        data = describe_output(tensor, finalizers)
        if name in ("avg", "premul_sum"):
            name = self._select_operator(opts, tensor, finalizers)
        return self._world.allreduce(data, name, self._get_timeout(opts))

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> None:
        if get_operator_name(opts.reduceOp) != "sum":
            raise InvalidArgumentError("sparse tensors support only ReduceOp.SUM")
        own, size = tensor.detach().coalesce(), self._world.size
        counts = torch.empty(size, dtype=torch.int64, device="cpu")
        gather_opts = _build_options(c10d.AllgatherOptions, asyncOp=False, timeout=opts.timeout)
        self.all_gather_single(counts, counts.new_tensor([own._nnz()]), gather_opts)
        gathered = []
        for part in (own.indices().t(), own.values()):
            blocks = [part.new_empty((count, *part.shape[1:])) for count in counts.tolist()]
            self.allgather([blocks], [part], gather_opts)
            gathered.append(torch.cat(blocks))
        total = torch.sparse_coo_tensor(
            gathered[0].t(), gathered[1], tensor.shape, check_invariants=True
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    @_declare_operation("all_reduce")
    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, op: Any = None
    ) -> dist.Work:
        if type(opts) is not c10d.AllreduceOptions:
            op = opts if op is None else op
            opts = _build_options(c10d.AllreduceOptions, reduceOp=op, timeout=timeout)
            tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        tensor = _get_only_item("tensors", tensors)
        if tensor.is_sparse and tensor.is_cpu:
            self._allreduce_sparse(tensor, opts)
            return self._build_work(opts, [], tensors, [])
        finalizers: Finalizers = []
        request = self._start_allreduce(tensor, opts, finalizers)
        return self._build_work(opts, [request], tensors, finalizers)

    @_declare_operation("all_reduce")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts = opts or c10d.AllreduceCoalescedOptions()
        finalizers: Finalizers = []
        requests = [self._start_allreduce(tensor, opts, finalizers) for tensor in tensors]
        return self._build_work(opts, requests, tensors, finalizers)

    @_declare_operation("broadcast")
    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, root: Any = None
    ) -> dist.Work:
        if type(opts) is not c10d.BroadcastOptions:
            root = opts if root is None else root
            opts = _build_options(c10d.BroadcastOptions, rootRank=root, timeout=timeout)
            tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        tensor = _get_only_item("tensors", tensors)
        finalizers: Finalizers = []
        request = self._start_broadcast(tensor, opts.rootRank, opts, finalizers)
        return self._build_work(opts, [request], tensors, finalizers)

    def _start_broadcast(
        self, tensor: Tensor, root: int, opts: Any, finalizers: Finalizers
    ) -> Request:
        is_root = root == self._world.rank
        data = describe_input(tensor) if is_root else describe_output(tensor, finalizers)
        return self._world.broadcast(data, root, self._get_timeout(opts))

    def _start_reduce(
        self, input: Tensor, output: Tensor, root: int, opts: Any, finalizers: Finalizers
    ) -> Request:
        is_root = root == self._world.rank
        source = describe_input(self._scale_input(opts, input))
        target = describe_output(output, finalizers) if is_root else None
        name = self._select_operator(opts, output if is_root else None, finalizers)
        return self._world.reduce(source, target, root, name, self._get_timeout(opts))

    @_declare_operation("reduce")
    def reduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts, tensor = opts or c10d.ReduceOptions(), _get_only_item("tensors", tensors)
        finalizers: Finalizers = []
        request = self._start_reduce(tensor, tensor, opts.rootRank, opts, finalizers)
        return self._build_work(opts, [request], tensors, finalizers)

    def _start_allgather(
        self, outputs: Sequence[Tensor], input: Tensor, opts: Any, finalizers: Finalizers
    ) -> list[Request]:
        rank = self._world.rank
        check_blocks("the output list", outputs, self._world.size, input.dtype)
        if have_equal_sizes(outputs) and outputs[0].nbytes < _MIN_SEPARATE_BLOCK_BYTES:
            source, target = describe_input(input), describe_outputs(outputs, finalizers)
            return [self._world.allgather(source, target, self._get_timeout(opts))]
        check_tensor(input)
        block = input.detach().reshape(outputs[rank].shape)
        if any(share_storage(block, output) for output in outputs):
            block = block.clone()
        finalizers.append(lambda: outputs[rank].copy_(block))
        return [
            self._start_broadcast(block if root == rank else output, root, opts, finalizers)
            for root, output in enumerate(outputs)
        ]

    @_declare_operation("all_gather")
    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> dist.Work:
        opts = opts or c10d.AllgatherOptions()
        if isinstance(input_tensors, Tensor):
            output_tensors, input_tensors = [output_tensors], [input_tensors]
        outputs = _get_only_item("output_tensors", output_tensors)
        input = _get_only_item("input_tensors", input_tensors)
        finalizers: Finalizers = []
        requests = self._start_allgather(outputs, input, opts, finalizers)
        return self._build_work(opts, requests, outputs, finalizers)

    @_declare_operation("all_gather")
    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None
    ) -> dist.Work:
        """`output_lists` has one list for each rank."""
        opts = opts or c10d.AllgatherOptions()
        if any(len(outputs) != len(input_list) for outputs in output_lists):
            raise InvalidArgumentError(f"each output list must have {len(input_list)} tensors")
        finalizers: Finalizers = []
        requests = []
        for index, input in enumerate(input_list):
            blocks = [outputs[index] for outputs in output_lists]
            requests += self._start_allgather(blocks, input, opts, finalizers)
        results = [output for outputs in output_lists for output in outputs]
        return self._build_work(opts, requests, results, finalizers)

    @_declare_operation("all_gather")
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = opts or c10d.AllgatherOptions()
        finalizers: Finalizers = []
        requests = []
        for output, input in zip(outputs, inputs, strict=True):
            check_blocks("the output", [output], 1, input.dtype)
            source, target = describe_input(input), describe_output(output, finalizers)
            requests.append(self._world.allgather(source, target, self._get_timeout(opts)))
        return self._build_work(opts, requests, outputs, finalizers)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_declare_operation("gather")
    def gather(
        self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts, input = opts or c10d.GatherOptions(), _get_only_item("input_tensors", input_tensors)
        finalizers: Finalizers = []
        outputs, root = [], opts.rootRank
        if root == self._world.rank:
            outputs = _get_only_item("output_tensors", output_tensors)
            check_blocks("the gather list", outputs, self._world.size, input.dtype)
        if input.nbytes < _MIN_SEPARATE_BLOCK_BYTES or root not in range(self._world.size):
            source = describe_input(input)
            target = describe_outputs(outputs, finalizers) if outputs else None
            requests = [self._world.gather(source, target, root, self._get_timeout(opts))]
        else:
            check_tensor(input)
            # The root's input is read first, as it may be one of the outputs.
            members = sorted(range(self._world.size), key=lambda member: member != root)
            requests = [
                self._start_transfer(
                    (member, input), (root, outputs[member] if outputs else None), opts, finalizers
                )
                for member in members
            ]
        return self._build_work(opts, requests, outputs, finalizers)

    def _start_transfer(
        self, sender: RankAndTensor, receiver: RankAndTensor, opts: Any, finalizers: Finalizers
    ) -> Request:
        """Starts a collective that moves one tensor from `sender` to `receiver`."""
        (sender_rank, input), (receiver_rank, output) = sender, receiver
        rank, size = self._world.rank, self._world.size
        source = target = None
        input_counts, output_counts = [0] * size, [0] * size
        if rank == sender_rank and input is not None:
            source, input_counts[receiver_rank] = describe_input(input), input.numel()
        if rank == receiver_rank and output is not None:
            target, output_counts[sender_rank] = describe_output(output, finalizers), output.numel()
        timeout = self._get_timeout(opts)
        return self._world.alltoallv(source, input_counts, target, output_counts, timeout)

    @_declare_operation("scatter")
    def scatter(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        opts = opts or c10d.ScatterOptions()
        output = _get_only_item("output_tensors", output_tensors)
        finalizers: Finalizers = []
        inputs, root = [], opts.rootRank
        if root == self._world.rank:
            inputs = _get_only_item("input_tensors", input_tensors)
            check_blocks("the scatter list", inputs, self._world.size, output.dtype)
        if output.nbytes < _MIN_SEPARATE_BLOCK_BYTES or root not in range(self._world.size):
            source = describe_input(concatenate(inputs)) if inputs else None
            target = describe_output(output, finalizers)
            requests = [self._world.scatter(source, target, root, self._get_timeout(opts))]
        else:
            check_tensor(output)
            # The root's output is written last, as it may be one of the inputs.
            members = sorted(range(self._world.size), key=lambda member: member == root)
            requests = [
                self._start_transfer(
                    (root, inputs[member] if inputs else None), (member, output), opts, finalizers
                )
                for member in members
            ]
        return self._build_work(opts, requests, output_tensors, finalizers)

    def _start_reduce_scatter(
        self, output: Tensor, input: Tensor, opts: Any, finalizers: Finalizers
    ) -> Request:
        source = describe_input(self._scale_input(opts, input))
        target = describe_output(output, finalizers)
        name = self._select_operator(opts, output, finalizers)
        return self._world.reduce_scatter(source, target, name, self._get_timeout(opts))

    @_declare_operation("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = opts or c10d.ReduceScatterOptions()
        finalizers: Finalizers = []
        requests = [
            self._start_reduce_scatter(output, input, opts, finalizers)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._build_work(opts, requests, outputs, finalizers)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_declare_operation("reduce_scatter")
    def reduce_scatter(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        opts = opts or c10d.ReduceScatterOptions()
        output = _get_only_item("output_tensors", output_tensors)
        inputs = _get_only_item("input_tensors", input_tensors)
        check_blocks("the input list", inputs, self._world.size, output.dtype)
        finalizers: Finalizers = []
        if have_equal_sizes(inputs):
            requests = [self._start_reduce_scatter(output, concatenate(inputs), opts, finalizers)]
        else:
            requests = [
                self._start_reduce(input, output, root, opts, finalizers)
                for root, input in enumerate(inputs)
            ]
        return self._build_work(opts, requests, output_tensors, finalizers)

    @_declare_operation("all_to_all")
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> dist.Work:
        opts = opts or c10d.AllToAllOptions()
        finalizers: Finalizers = []
        source, target = describe_input(input), describe_output(output, finalizers)
        input_counts = _count_elements(input, input_split_sizes, self._world.size)
        output_counts = _count_elements(output, output_split_sizes, self._world.size)
        timeout = self._get_timeout(opts)
        if input_split_sizes or output_split_sizes:
            request = self._world.alltoallv(source, input_counts, target, output_counts, timeout)
        else:
            request = self._world.alltoall(source, target, timeout)
        return self._build_work(opts, [request], [output], finalizers)

    @_declare_operation("all_to_all")
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        opts = opts or c10d.AllToAllOptions()
        check_blocks("the input list", inputs, self._world.size, inputs[0].dtype)
        check_blocks("the output list", outputs, self._world.size, inputs[0].dtype)
        finalizers: Finalizers = []
        request = self._world.alltoallv(
            describe_input(concatenate(inputs)),
            [input.numel() for input in inputs],
            describe_outputs(outputs, finalizers),
            [output.numel() for output in outputs],
            self._get_timeout(opts),
        )
        return self._build_work(opts, [request], outputs, finalizers)

    @_declare_operation("barrier")
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:
        if type(opts) is not c10d.BarrierOptions:
            opts = _build_options(c10d.BarrierOptions, timeout=timeout or opts)
        # As in Gloo, the outputs of earlier collectives are complete after a barrier.
        finalizers: Finalizers = [work.finish for work in list(self._context.unfinalized_works)]
        request = self._world.barrier(self._get_timeout(opts))
        return self._build_work(opts, [request], [], finalizers)

    @_declare_operation("barrier")
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier after whose `timeout` rank 0 names all ranks that have not arrived."""
        seconds = self._context.timeout if timeout is None else timeout.total_seconds()
        self._monitored_barrier_count += 1
        # The tags of `send` have 32 bits, so these match none of them.
        tag, endpoint = self._monitored_barrier_count << 32, self._endpoint
        if self._world.rank != 0:
            endpoint.send(0, b"", tag, None, False, None).complete()
            endpoint.recv_bytes((0, tag, 0), self._context.timeout).complete()
            return
        members = range(1, self._world.size)
        arrivals = [endpoint.recv(bytearray(), (member, tag, 0), seconds) for member in members]
        missing_ranks = []
        for member, arrival in zip(members, arrivals, strict=True):
            try:
                arrival.complete()
            except (OperationTimeoutError, PeerError):
                missing_ranks.append(self._context.get_global_rank(member))
        if missing_ranks:
            raise OperationTimeoutError(
                f"Rank {self._context.get_global_rank(0)} timed out in monitoredBarrier after "
                f"{seconds:g} s: ranks {missing_ranks} have not arrived"
            )
        for member in members:
            endpoint.send(member, b"", tag, None, False, None).complete()

    @_declare_operation("send")
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        data = describe_input(_get_only_item("tensors", tensors))
        request = self._endpoint.send(dstRank, data, tag & _TAG_MASK, None, False, None)
        request.move_to_background()
        return MessageWork(self._context, [request], tensors, [])

    @_declare_operation("recv")
    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> dist.Work:
        finalizers: Finalizers = []
        buffer = describe_output(_get_only_item("tensors", tensors), finalizers)
        request = self._endpoint.recv(buffer, (srcRank, tag & _TAG_MASK, 0), None)
        request.move_to_background()
        return MessageWork(self._context, [request], tensors, finalizers)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    # PyTorch has two names for each of these.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
