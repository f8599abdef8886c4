"""What the plugin changes in vLLM's scheduler."""

from collections.abc import Callable
from typing import Any

from . import option_of


def unpad_first_tokens(stock: Callable[..., Any], scheduler: Any, step: Any) -> Any:
    """Take back the placeholder drafts with which vLLM pads a one-token prompt that joins running requests.

    The model runner would take that row for a running request, and read the state that an earlier one left in its page.
    """
    drafts = step.scheduled_spec_decode_tokens
    if drafts and option_of(scheduler.vllm_config) is not None:
        for request in [request for request in drafts if scheduler.requests[request].num_computed_tokens == 0]:
            padding = len(drafts.pop(request))
            step.num_scheduled_tokens[request] -= padding
            step.total_num_scheduled_tokens -= padding
    return stock(scheduler, step)
