"""vLLM's description of a step, as the groups of requests that are treated alike. Nothing here reads the device."""

from typing import Any, NamedTuple

from torch import Tensor

from hf_stepquant_kernels import Requests

from .frame import PADDING


class Group(NamedTuple):
    """Requests, and the places of their tokens in the batch.

    Attributes:
        accepted: How many of each request's last verified tokens stand, if these requests carry drafts.
        decodes: How many of the requests, from the first, have one generated token each. The rest read prompts.
        prompts: Those others, with their tokens counted from the first of them.
    """

    tokens: Tensor | slice
    requests: Requests
    accepted: Tensor | None = None
    decodes: int = 0
    prompts: Requests | None = None


def groups_of(metadata: Any) -> list[Group]:
    """Requests with drafts, and those without. `metadata` is a `GDNAttentionMetadata`."""
    groups, everything, drafting = [], slice(metadata.num_actual_tokens), metadata.num_spec_decodes
    if drafting:
        slots, starts = metadata.spec_state_indices_tensor[:drafting, 0], metadata.spec_query_start_loc[: drafting + 1]
        tokens = metadata.spec_token_indx if metadata.num_prefills else everything
        requests = Requests(slots.contiguous(), starts, None, PADDING)
        groups.append(Group(tokens, requests, metadata.num_accepted_tokens[:drafting]))
    if metadata.num_prefills:
        decodes, fresh = metadata.num_decodes, ~metadata.has_initial_state
        slots = metadata.non_spec_state_indices_tensor.contiguous()
        requests = Requests(slots, metadata.non_spec_query_start_loc, fresh, PADDING)
        prompts = Requests(slots[decodes:], metadata.prefill_query_start_loc, fresh[decodes:], PADDING)
        groups.append(Group(metadata.non_spec_token_indx if drafting else everything, requests, None, decodes, prompts))
    elif metadata.num_decodes:  # A captured graph covers the padding too.
        slots = metadata.non_spec_state_indices_tensor[everything].contiguous()
        groups.append(Group(slice(len(slots)), Requests(slots, padding=PADDING), None, len(slots)))
    return groups
