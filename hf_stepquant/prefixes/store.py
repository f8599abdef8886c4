"""`generate` that resumes from a stored prefix, and stores states where later prompts will want them."""

import os
from typing import Any

import torch
from torch import Tensor

from ..cache import StepQuantRecurrentCache, plan_for
from ..conversations import batching
from ..hooks.endings import watching_ends
from ..hooks.resuming import inferred_mask, setting
from ..layers.hybrid import attention_layers, counts_by_position
from ..layers.recording import count_rows, count_tokens
from ..model import patches
from ..model.calling import cache_argument, input_device, unwrapped
from ..model.history import UNKNOWN
from .calls import MEDIA, TYPES, Reader, check_call
from .entries import PromptPrefixes
from .roots import model_digest, namespace_suffix, with_arguments
from .shelf import Shelf

# A chat template renders the last few tokens of a prompt differently once a reply follows them.
MARGIN = 16


class PrefixStore:
    """Keeps the states of prompts that a model has read, so that later prompts are read only from where they differ.

    Args:
        folder: Where to keep them, across restarts and processes. By default they stay in the CPU's memory.
        max_bytes: What was used longest ago is dropped to stay under this.
        cache_options: Those of `StepQuantRecurrentCache`, such as `plan` and `attention`.
    """

    def __init__(
        self, model: Any, folder: str | os.PathLike[str] | None = None, max_bytes: float = 2**32, **cache_options: Any
    ) -> None:
        patches.require(patches.STORING)
        if not isinstance(max_bytes, int | float) or not max_bytes >= 2**16:
            raise ValueError(f"max_bytes must be a number of at least {2**16:,}, not {max_bytes!r}.")
        plan = cache_options.pop("plan", None)
        self.model, self._options, self._plan = model, cache_options, None if plan is None else plan_for(model, plan)
        for index, layer in attention_layers(self._new_cache().layers).items():
            if counts_by_position(layer):
                raise ValueError(f"A prefix store cannot serve layer {index}, which has sliding or sparse attention.")
        self._shelf = Shelf(folder, max_bytes)

    @property
    def nbytes(self) -> int:
        """What the store holds now."""
        return self._shelf.nbytes

    def clear(self, namespace: str | None = None) -> None:
        """Remove one namespace, or by default everything. None of its bytes stay in the file."""
        self._shelf.clear(namespace_suffix(namespace))

    def _new_cache(self) -> StepQuantRecurrentCache:
        return StepQuantRecurrentCache(unwrapped(self.model).config, plan_for(self.model, self._plan), **self._options)

    def _media_end(self, tokens: list[int]) -> int:
        """The position after the last image or video, and its closing token."""
        config = unwrapped(self.model).config
        kinds = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")}
        return max((place + 2 for place, token in enumerate(tokens) if token in kinds), default=0)

    def _read(self, cache: Any, prefixes: PromptPrefixes, reader: Reader, to_the_end: bool) -> Any:
        """Take an empty cache through most of one prompt, or `to_the_end` through all but its last token."""
        tokens, last = prefixes.tokens, len(prefixes.tokens) - 1
        seen = prefixes.resume(cache, unwrapped(self.model), last)
        # The images are read together, from the start, so nothing is stored before they end.
        least = min(self._media_end(tokens), last) if reader.has_media else 1
        wanted = {max(n, least) for n in (prefixes.shared_length(), len(tokens) - MARGIN) if reader.has_media or n > 0}
        wanted = {length for length in wanted if length <= max(len(tokens) - MARGIN, least)}
        # Before transformers 5.27, `generate` cannot read the rest of a prompt in chunks.
        chunks = range(last, least - 1, -reader.chunk_size) if reader.chunk_size else ()
        token_ids = torch.tensor([tokens], device=input_device(self.model))
        for end in sorted(length for length in {*wanted, *chunks, *[last] * to_the_end} if seen < length <= last):
            reader.read(cache, token_ids[:, :end], is_first=not seen)
            if end in wanted:
                prefixes.keep(cache, end)
            seen = end
        return cache

    def _keep_row(self, root: bytes, suffix: bytes, cache: Any, row: int) -> None:
        is_single = count_rows(cache) == 1 and not cache.history.has_padding
        single = cache if is_single else batching.split(cache, None, [row])[0]
        tokens = single.history.tokens(1, length := count_tokens(single))[0].tolist()
        if UNKNOWN not in tokens:
            PromptPrefixes(self._shelf, root, suffix, tokens).keep(single, length)

    def _checked_mask(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
        mask = kwargs.get("attention_mask")
        mask = inferred_mask(self.model, (), kwargs, input_ids) if mask is None else mask.long()
        if input_ids.ndim != 2 or not input_ids.numel() or mask.shape != input_ids.shape:
            raise ValueError("input_ids must be [batch, tokens] and not empty, and a mask must have the same shape.")
        if not mask[:, -1].all():
            raise ValueError("A prefix store needs padding on the left. Set the tokenizer's padding_side to 'left'.")
        if any(kwargs.get(name) is not None for name in MEDIA) and (len(input_ids) > 1 or not mask.all()):
            raise ValueError("A prefix store takes images and videos for one unpadded prompt at a time.")
        return mask

    @torch.no_grad()
    def generate(self, input_ids: Tensor, *, namespace: str | None = None, **kwargs: Any) -> Any:
        """What `model.generate` returns for these whole prompts. A batch comes with its mask.

        Args:
            namespace: A name, such as a user's. Only calls with the same one share what is stored.
        """
        check_call(self.model, kwargs)
        mask, suffix, cache = self._checked_mask(input_ids, kwargs), namespace_suffix(namespace), self._new_cache()
        readers = [Reader(self.model, kwargs, row, len(mask)) for row in range(len(mask))]
        digest = model_digest(self._shelf, self.model, [cache.plan.digest, cache.attention])  # A model can change.
        roots = [with_arguments(digest, reader.key) for reader in readers]
        rows = [row[real.bool()].tolist() for row, real in zip(input_ids, mask, strict=True)]
        is_batch = len(rows) > 1 or not mask.all()
        if not is_batch or min(map(len, rows)) > 1:  # A row of one token has no state to join, so all are read whole.
            caches = [
                self._read(cache._empty_copy(), PromptPrefixes(self._shelf, root, suffix, tokens), reader, is_batch)
                for root, tokens, reader in zip(roots, rows, readers, strict=True)
            ]
            cache = batching.concatenate(caches, mask[:, :-1])[0] if is_batch else caches[0]

        def keep(row: int) -> None:
            self._keep_row(roots[row * len(roots) // count_rows(cache)], suffix, cache, row)

        kwargs = {name: value for name, value in kwargs.items() if name not in (TYPES, *MEDIA)}
        with watching_ends(cache, keep) as ended:
            output = self.model.generate(
                input_ids=input_ids, **kwargs | {"attention_mask": mask, cache_argument(self.model): cache}
            )
        if (setting(self.model, (), kwargs, "num_beams") or 1) == 1:
            for row in sorted({*range(count_rows(cache))} - ended):
                keep(row)
        return output
