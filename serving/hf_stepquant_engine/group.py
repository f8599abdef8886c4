"""The requests of one step, in groups that are treated alike."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hf_stepquant_kernels import Requests

Bounds = tuple[int, ...]


class Prompts(NamedTuple):
    """Requests that read prompts, and the run of their group's tokens that their `starts` count within.

    `bounds` is a copy of `starts` on the host, and `rows` says which of the step's prompts these are.
    """

    tokens: slice
    requests: Requests
    bounds: Bounds
    rows: slice = slice(None)

    def in_pieces(self, most: int) -> Iterator["Prompts"]:
        """Up to `most` requests at a time."""
        slots, starts, fresh, padding = self.requests
        assert slots is not None and starts is not None and fresh is not None
        if len(slots) <= most:
            yield self
            return
        for first in range(0, len(slots), most):
            rows, ends = slice(first, first + most), slice(first, first + most + 1)
            start, *_, end = bounds = self.bounds[ends]
            if end > start:
                requests = Requests(slots[rows], starts[ends] - start, fresh[rows], padding)
                tokens = slice(self.tokens.start + start, self.tokens.start + end)
                yield Prompts(tokens, requests, tuple(bound - start for bound in bounds), rows)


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
