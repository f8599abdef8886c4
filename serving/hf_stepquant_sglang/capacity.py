"""How SGLang divides its memory between states and attention. This needs no SGLang."""

from typing import NamedTuple

STOCK_RATIO = 0.9  # SGLang's default --mamba-full-memory-ratio


class Costs(NamedTuple):
    """Bytes in one process.

    Attributes:
        slot, bf16_slot: Of a slot, convolution states included, with a packed state and with a BF16 one.
        token: Of one token in the attention cache.
        slots_a_request: A running request takes several slots if there is a radix cache.
    """

    slot: int
    bf16_slot: int
    token: int
    slots_a_request: int

    def ratio_for(self, context: int) -> float:
        """The memory of states over that of attention, for a user who has not chosen it.

        It gives a request as many tokens as SGLang's default does with a BF16 state, so that slots and tokens both
        grow by the same factor. If no request can be that long, it gives each the longest context.
        """
        return max(STOCK_RATIO * self.slot / self.bf16_slot, self.slots_a_request * self.slot / (context * self.token))


def slots_in(memory: float, ratio: float, slot: int) -> int:
    """As SGLang counts them. It keeps one more for padding."""
    return int(memory * ratio / (1 + ratio) // slot) - 1
