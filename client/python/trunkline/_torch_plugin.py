"""The entry point that `import torch` calls. It loads the backend only when a group needs it."""

from typing import Any

BACKEND_NAME = "trunkline"


def _create_process_group(options: Any, _backend_options: object) -> Any:
    from .torch import ProcessGroupTrunkline

    return ProcessGroupTrunkline(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.global_ranks_in_group,
    )


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available() and BACKEND_NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(
            BACKEND_NAME, _create_process_group, extended_api=True, devices=["cpu"]
        )
