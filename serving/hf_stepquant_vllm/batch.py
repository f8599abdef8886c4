"""vLLM's description of a step, as the groups of requests that are treated alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_stepquant_engine import Group, Prompts
from hf_stepquant_kernels import Requests

PADDING = 0  # vLLM's null block, which requests that only pad a batch point at. It must not be written.
_BOUNDS = "stepquant_bounds"


def keep_bounds(stock: Callable[..., Any], starts: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Only vLLM's tables for the convolution are made from the host's copy of where prompts start. Keep it with them,
    so that cutting prompts into pieces and chunks need not wait for the device."""
    tables = stock(starts, *arguments, **keywords)
    tables[0][_BOUNDS] = tuple(starts.tolist())
    return tables


def aligned(tensor: Tensor) -> Tensor:
    """At a multiple of 16 bytes. Triton would compile vLLM's kernels anew for a tensor that is not."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _vector(column: Tensor) -> Tensor:
    """With a stride of 1, which vLLM's convolution is compiled for."""
    return aligned(column) if column.stride(0) == 1 else column.new_empty(len(column)).copy_(column)


def _mamba2_groups(metadata: Any, most_prompts: int) -> list[Group]:
    """Those that decode come first. If the engine drafts at all, they all count as having drafts."""
    groups, count, decoded = [], metadata.num_decodes, metadata.num_decode_tokens
    if count:
        slots, starts = _vector(metadata.state_indices_tensor_d[:count, 0]), metadata.query_start_loc_d
        if starts is None:
            groups.append(Group(slice(count), Requests(slots, padding=PADDING), None, count))
        else:
            requests = Requests(slots, starts[: count + 1], None, PADDING)
            groups.append(Group(slice(decoded), requests, metadata.num_accepted_tokens[:count]))
    if metadata.num_prefills:
        slots, tokens = _vector(metadata.state_indices_tensor_p), metadata.num_prefill_tokens
        requests = Requests(slots, metadata.query_start_loc_p, ~metadata.has_initial_states_p, PADDING)
        prompts = Prompts(slice(0, tokens), requests, metadata.nums_dict[_BOUNDS]).in_pieces(most_prompts)
        groups.append(Group(slice(decoded, decoded + tokens), requests, prompts=(*prompts,)))
    return groups


def groups_of(metadata: Any, most_prompts: int) -> list[Group]:
    """Requests with drafts, and those without, from a `GDNAttentionMetadata` or a `Mamba2AttentionMetadata`."""
    if hasattr(metadata, "state_indices_tensor_d"):
        return _mamba2_groups(metadata, most_prompts)
    groups, everything, drafting = [], slice(metadata.num_actual_tokens), metadata.num_spec_decodes
    others = metadata.non_spec_token_indx if drafting else everything
    if drafting:
        slots, starts = metadata.spec_state_indices_tensor[:drafting, 0], metadata.spec_query_start_loc[: drafting + 1]
        tokens = metadata.spec_token_indx if metadata.num_prefills or metadata.num_decodes else everything
        groups.append(
            Group(tokens, Requests(_vector(slots), starts, None, PADDING), metadata.num_accepted_tokens[:drafting])
        )
    if metadata.num_prefills:
        decodes, fresh = metadata.num_decodes, ~metadata.has_initial_state
        slots = _vector(metadata.non_spec_state_indices_tensor)
        requests = Requests(slots, metadata.non_spec_query_start_loc, fresh, PADDING)
        if (starts := metadata.prefill_query_start_loc) is None:  # in Kimi K3
            starts = metadata.non_spec_query_start_loc[decodes:] - decodes
        reading = Requests(slots[decodes:], starts, fresh[decodes:], PADDING)
        bounds = tuple(bound - decodes for bound in metadata.nums_dict[_BOUNDS][decodes:])
        prompts = Prompts(slice(decodes, decodes + bounds[-1]), reading, bounds).in_pieces(most_prompts)
        groups.append(Group(others, requests, None, decodes, (*prompts,)))
    elif metadata.num_decodes:  # A captured graph covers the padding too.
        slots = _vector(metadata.non_spec_state_indices_tensor[everything])
        groups.append(
            Group(others if drafting else slice(len(slots)), Requests(slots, padding=PADDING), None, len(slots))
        )
    return groups


def rehearsals(drafts: int, many: int, device: torch.device) -> list[Group]:
    """Groups of padding that between them take every compiled kernel that a real step can.

    Triton compiles vLLM's kernels apart for a size of 1, for a multiple of 16, and for any other. Ours are compiled for
    few requests and for `many`.
    """

    def requests(count: int, length: int) -> Requests:
        starts = length * torch.arange(count + 1, dtype=torch.int32, device=device)
        return Requests(starts.new_full((count,), PADDING), starts, None, PADDING)

    groups = []
    for count in (1, 2, 16, many):
        groups.append(Group(slice(count), requests(count, 1)._replace(starts=None), None, count))
        if drafts:
            groups.append(Group(slice(count), requests(count, 1), torch.ones(count, dtype=torch.int32, device=device)))
    for count, length in ((1, 1), (1, 2), (2, 8)):
        reading = requests(count, length)._replace(fresh=torch.ones(count, dtype=torch.bool, device=device))
        prompts = (Prompts(slice(0, count * length), reading, tuple(range(0, count * length + 1, length))),)
        # In Mamba2 the prompts follow the decoded tokens, so they may start at an address that is not aligned.
        groups += [Group(slice(first, first + count * length), reading, prompts=prompts) for first in (0, 1)]
    if drafts:  # In a step with both drafts and prompts, each group's tokens are gathered, and so have other strides.
        mixed = [group for group in groups if group.requests.starts is not None]
        groups += [group._replace(tokens=torch.arange(17 + many, device=device)[group.tokens]) for group in mixed]
    return groups
