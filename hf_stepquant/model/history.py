"""What a cache has read: its tokens, its padding, and what the model would otherwise remember of it."""

import contextvars
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Stand in the place of a token id. A token is unknown if it came as an embedding, in a compiled step or in an old file.
PADDING, UNKNOWN = -1, -2


class History:
    """The tokens of each row, in order.

    Attributes:
        offsets: `[B, 1]`, a vision model's `rope_deltas`, which it adds to positions after an image. None is zero.
        has_padding: Whether any row may have some.
        pad_id: The token that `generate` put after rows that ended early, if any has.
        has_ended: `[B]`, the rows for which the last output of `generate` ends in that token, which is yet unread.
        is_given: Whether the caller of `generate` holds the cache.
        is_open: Whether a forward pass is under way.
        is_touched: Whether that pass has reached a layer.
        is_broken: Whether a pass failed after it had, which leaves the layers at different tokens.
        repeated: How many tokens at the start of the next pass the cache has read already.
    """

    def __init__(self, tokens: Tensor | None = None, offsets: Tensor | None = None) -> None:
        self._pieces, self.length = ([], 0) if tokens is None else ([tokens], tokens.shape[1])
        self.offsets, self.repeated = offsets, 0
        self.has_padding = tokens is not None and bool((tokens == PADDING).any())
        self.pad_id: int | None = None
        self.has_ended: Tensor | None = None
        self.is_given = self.is_open = self.is_touched = self.is_broken = False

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
        self.length, self.has_ended = seen + tokens.shape[1], None
        self.fit_offsets(len(tokens))

    def fit_offsets(self, rows: int) -> None:
        """For beams or samples, `generate` adds one offset for each prompt, and only then repeats the rows."""
        if self.offsets is not None and 0 < rows != len(self.offsets):
            self.offsets = self.offsets[torch.arange(rows, device=self.offsets.device) * len(self.offsets) // rows]

    def end(self, lengths: Mapping[int, int], pad_id: int, rows: int, length: int) -> None:
        """These rows ended after so many tokens, and `generate` has padded them since."""
        ends = torch.tensor([lengths.get(row, length + 1) for row in range(rows)], device="cpu")
        is_padding = torch.arange(length, device="cpu") >= ends[:, None]
        self._pieces, self.length = [self.tokens(rows, length).masked_fill(is_padding, PADDING)], length
        self.pad_id, self.has_ended, self.has_padding = pad_id, ends <= length, True

    def without_fillers(self, is_real: Tensor, token_ids: Tensor | None, seen: int) -> Tensor:
        """A mask of the `seen` tokens and new ones, less the padding of rows that ended early. A caller's mask often
        counts that, since `generate` returns none. `token_ids` are the mask's last, if they are known."""
        if self.pad_id is None:
            return is_real
        is_filler = F.pad(self.tokens(len(is_real), seen) == PADDING, (0, is_real.shape[1] - seen))
        if self.has_ended is not None:
            is_filler[:, seen] = self.has_ended
        if token_ids is not None:
            is_filler[:, -token_ids.shape[1] :] &= token_ids.cpu() == self.pad_id
        return is_real & ~is_filler

    def crop(self, length: int) -> None:
        if self._pieces and length < self.length:
            self._pieces, self.length = [self.tokens(len(self._pieces[0]), length)], length

    def select(self, rows: Tensor) -> None:
        if self._pieces:
            self._pieces = [self.tokens(len(self._pieces[0]), self.length)[rows.cpu()]]
        if self.offsets is not None:
            self.offsets = self.offsets[rows.to(self.offsets.device)]
        if self.has_ended is not None:
            self.has_ended = self.has_ended[rows.cpu()]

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


def joined(histories: Sequence[History], is_real: Tensor) -> History:
    """Single conversations as one batch, with padding wherever a token is not real."""
    tokens = torch.full(is_real.shape, PADDING, device="cpu")
    tokens[is_real] = torch.cat([x.tokens(1, n)[0] for x, n in zip(histories, is_real.sum(1).tolist(), strict=True)])
    known = next((each.offsets for each in histories if each.offsets is not None), None)
    if known is None:
        return History(tokens)
    return History(tokens, torch.cat([0 * known if each.offsets is None else each.offsets for each in histories]))


# The history of the packed cache that this thread's model is working on.
active: contextvars.ContextVar[History | None] = contextvars.ContextVar("history", default=None)
