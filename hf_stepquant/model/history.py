"""What a cache has read: its tokens, its padding, and what the model would otherwise remember of it."""

import contextvars
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Stand in the place of a token id. A token is unknown if it came as an embedding, in a compiled step or in an old file.
PADDING, UNKNOWN = -1, -2


class History:
    """The tokens of each row, in order.

    Attributes:
        offsets: `[B, 1]`, what a model that sees adds to positions after an image. None is zero.
        has_padding: Whether any row may have some.
        is_open: Whether a forward pass is under way.
        is_touched: Whether that pass has reached a layer.
        is_broken: Whether a pass failed after it had, which leaves the layers at different tokens.
        repeated: How many tokens at the start of the next pass the cache has read already.
    """

    def __init__(self, tokens: Tensor | None = None, offsets: Tensor | None = None) -> None:
        self._pieces, self.length = ([], 0) if tokens is None else ([tokens], tokens.shape[1])
        self.offsets, self.repeated = offsets, 0
        self.has_padding = tokens is not None and bool((tokens == PADDING).any())
        self.is_open = self.is_touched = self.is_broken = False

    def require_sound(self) -> None:
        if self.is_broken:
            raise ValueError(
                "A forward pass failed half-way through this cache, so its layers have read different tokens. Load it "
                "again, or call reset() and read the conversation anew."
            )

    def tokens(self, rows: int, length: int) -> Tensor:
        """`[rows, length]` on the CPU, for a cache of that size. Pieces stay on their device until they are needed."""
        if not self._pieces or len(self._pieces[0]) != rows:
            return torch.full((rows, length), UNKNOWN, device="cpu")
        self._pieces = [torch.cat([piece.cpu() for piece in self._pieces], dim=1)]
        return F.pad(self._pieces[0], (0, length - self.length), value=UNKNOWN)

    def append(self, tokens: Tensor, seen: int) -> None:
        """Add the tokens that followed the cache's first `seen`."""
        if seen != self.length or len(self._pieces) > 256 or (self._pieces and len(self._pieces[0]) != len(tokens)):
            self._pieces = [self.tokens(len(tokens), seen)]
        self._pieces.append(tokens)
        self.length = seen + tokens.shape[1]
        if self.offsets is not None and len(self.offsets) != len(tokens):  # `generate` has repeated the rows.
            self.offsets = self.offsets.repeat_interleave(len(tokens) // len(self.offsets), 0)

    def crop(self, length: int) -> None:
        if self._pieces and length < self.length:
            self._pieces, self.length = [self.tokens(len(self._pieces[0]), length)], length

    def select(self, rows: Tensor) -> None:
        if self._pieces:
            self._pieces = [self.tokens(len(self._pieces[0]), self.length)[rows.cpu()]]
        if self.offsets is not None:
            self.offsets = self.offsets[rows.to(self.offsets.device)]

    def check_prompt(self, rows: int, seen: int, token_ids: Tensor, mask: Tensor | None) -> None:
        """Raise unless the prompt starts with the `seen` tokens that the cache has read."""
        given = (token_ids if mask is None else token_ids.masked_fill(mask == 0, PADDING)).cpu()[:, :seen]
        own = self.tokens(rows, seen)[:, : given.shape[1]]
        given = given.repeat_interleave(rows // len(given), 0)
        if len(differing := ((own != given) & (own != UNKNOWN)).T.nonzero()):
            place, row = differing[0].tolist()
            had, has = ("padding" if x == PADDING else f"token {x}" for x in (own[row, place], given[row, place]))
            raise ValueError(
                f"The prompt parts from what the cache has read at position {place} of row {row}: the cache read "
                f"{had}, and the prompt has {has}. A recurrent state cannot take tokens back. Use a new cache, or a "
                "PrefixStore."
            )


def joined(histories: Sequence[History], lengths: Sequence[int], total: int) -> History:
    """Single conversations as one batch, padded on the left to `total` tokens."""
    pairs = zip(histories, lengths, strict=True)
    tokens = torch.cat([F.pad(each.tokens(1, n), (total - n, 0), value=PADDING) for each, n in pairs])
    known = next((each.offsets for each in histories if each.offsets is not None), None)
    if known is None:
        return History(tokens)
    return History(tokens, torch.cat([0 * known if each.offsets is None else each.offsets for each in histories]))


# The history of the packed cache that this thread's model is working on.
active: contextvars.ContextVar[History | None] = contextvars.ContextVar("history", default=None)
