"""The requests of one step, in groups that are treated alike."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hf_stepquant_kernels import Requests


class Prompts(NamedTuple):
    """Requests that read prompts, and the run of their group's tokens that their `starts` count within.

    `rows` says which of the step's prompts these are.
    """

    tokens: slice
    requests: Requests
    rows: slice = slice(None)

    def in_pieces(self, most: int) -> Iterator["Prompts"]:
        """Up to `most` requests at a time. If that takes several pieces, it waits for the device."""
        slots, starts, fresh, padding = self.requests
        assert slots is not None and starts is not None and fresh is not None
        if len(slots) <= most:
            yield self
            return
        bounds = [self.tokens.start + start for start in starts.tolist()]
        for first in range(0, len(slots), most):
            end = min(first + most, len(slots))
            if bounds[end] > bounds[first]:
                requests = Requests(
                    slots[first:end], starts[first : end + 1] - starts[first], fresh[first:end], padding
                )
                yield Prompts(slice(bounds[first], bounds[end]), requests, slice(first, end))


class Group(NamedTuple):
    """Either requests that carry drafts, or requests that do not.

    Attributes:
        tokens: The places of their tokens in the step's batch.
        requests: All of them, with int32 slots.
        accepted: With drafts, how many of the tokens that each request last verified were accepted.
        decodes: Without drafts, how many of the requests, from the first, have one generated token each.
        prompts: The others.
    """

    tokens: Tensor | slice
    requests: Requests
    accepted: Tensor | None = None
    decodes: int = 0
    prompts: tuple[Prompts, ...] = ()

    @property
    def slots(self) -> Tensor:
        assert self.requests.slots is not None
        return self.requests.slots
