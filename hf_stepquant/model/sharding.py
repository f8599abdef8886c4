"""Models that are spread over several processes.

transformers' own tensor-parallel plans replicate the recurrent heads. Under a plan that shards them, each process has
an equal run of them, in the order of the ranks. The tensor-parallel axis is the innermost one of the device mesh.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def head_share(local_heads: int, heads: int) -> tuple[int, int]:
    """Which run of a layer's heads this process has, and of how many."""
    if local_heads == heads:
        return 0, 1
    count, left = divmod(heads, local_heads)
    if left or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() % count:
        raise ValueError(
            f"A layer has {local_heads} value heads where its config gives {heads}, and they are not sharded evenly "
            "over processes. Make the config match the weights."
        )
    return dist.get_rank() % count, count


def gather_heads(tensor: Tensor, dim: int, model: Any) -> Tensor:
    """Every process's heads, joined along `dim`."""
    mesh = getattr(model, "_device_mesh", None)
    group = None if mesh is None else mesh.get_group(mesh.ndim - 1)
    parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts, dim)


def is_whole(model: Any) -> bool:
    """Whether this process can run the model alone. Tensor parallelism, FSDP and ZeRO need all of them in step."""
    spread = (
        type(weight).__name__ in ("DTensor", "FlatParameter") or hasattr(weight, "ds_id")
        for weight in model.parameters()
    )
    return getattr(model, "_device_mesh", None) is None and not any(spread)
