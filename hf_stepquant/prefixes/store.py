"""`generate` that resumes from a stored prefix, and stores states where later prompts will want them."""

import hashlib
import os
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, StoppingCriteria, StoppingCriteriaList

from ..cache import StepQuantRecurrentCache, plan_for
from ..conversations import batching
from ..hooks.resuming import setting
from ..layers.hybrid import attention_layers
from ..layers.recording import count_rows, count_tokens
from ..model.calling import cache_argument, input_device, unwrapped
from ..model.history import UNKNOWN
from .entries import Path, model_digest
from .shelf import Shelf

# A chat template renders the last few tokens of a prompt differently once a reply follows them.
MARGIN = 16
_MEDIA = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")
_TYPES = "mm_token_type_ids"


class _KeepEnded(StoppingCriteria):
    """Stops nothing. It stores each row of a batch as it ends, before the row goes on to read padding."""

    def __init__(self, store: "PrefixStore", root: bytes, cache: Any, ends: Tensor) -> None:
        self._store, self._root, self._cache, self._ends, self.ended = store, root, cache, ends, set[int]()

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        for row in {*torch.isin(input_ids[:, -1].cpu(), self._ends).nonzero().flatten().tolist()} - self.ended:
            self._store._keep_row(self._root, self._cache, row)
            self.ended.add(row)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class PrefixStore:
    """Keeps the states of prompts that a model has read, so that later prompts are read only from where they differ.

    Args:
        folder: Where to keep them, across restarts and processes. By default they stay in the CPU's memory.
        max_bytes: What was used longest ago is dropped to stay under this.
        cache_options: Those of `StepQuantRecurrentCache`, such as `plan` and `attention`.
    """

    def __init__(
        self, model: Any, folder: str | os.PathLike[str] | None = None, max_bytes: int = 2**32, **cache_options: Any
    ) -> None:
        if not isinstance(max_bytes, int | float) or not max_bytes >= 2**16:
            raise ValueError(f"max_bytes must be a number of at least {2**16:,}, not {max_bytes!r}.")
        self.model, self._options = model, {**cache_options, "plan": plan_for(model, cache_options.get("plan"))}
        for index, layer in attention_layers((cache := self._new_cache()).layers).items():
            if getattr(layer, "is_sliding", False) or batching.is_sparse(layer):
                raise ValueError(f"A prefix store cannot serve layer {index}, which has sliding or sparse attention.")
        self._format = [cache.plan.digest, cache.attention]
        self._shelf = Shelf(folder, int(max_bytes))

    @property
    def nbytes(self) -> int:
        """What the store holds now."""
        return self._shelf.nbytes

    def _new_cache(self) -> StepQuantRecurrentCache:
        return StepQuantRecurrentCache(unwrapped(self.model).config, **self._options)

    def _root(self, media: dict[str, Tensor]) -> bytes:
        """A digest of all but the tokens. It is taken anew at each call, since a model can change."""
        digest = hashlib.sha256(model_digest(self._shelf, self.model, self._format))
        for kind, tensor in sorted(media.items()):
            digest.update(f"{kind}{tensor.dtype}{tensor.shape}".encode())
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.digest()

    def _media_end(self, tokens: list[int]) -> int:
        """The position after the last image or video, and its closing token."""
        config = unwrapped(self.model).config
        kinds = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")}
        return max((place + 2 for place, token in enumerate(tokens) if token in kinds), default=0)

    def _read(self, root: bytes, tokens: list[int], media: dict[str, Tensor], to_the_end: bool) -> Any:
        """A cache that has read most of one prompt, or `to_the_end` all but its last token."""
        cache, path, last = self._new_cache(), Path(self._shelf, root, tokens), len(tokens) - 1
        seen = path.resume(cache, unwrapped(self.model), last)
        # The images go through the model in one pass, from the start, so nothing is stored before they end.
        least = min(self._media_end(tokens), last) if media else 1
        wanted = {max(length, least) for length in (path.shared_length(), len(tokens) - MARGIN) if media or length > 0}
        wanted = {length for length in wanted if length <= max(len(tokens) - MARGIN, least)}
        token_ids = torch.tensor([tokens], device=input_device(self.model))
        for end in sorted(length for length in wanted | ({last} if to_the_end else set()) if seen < length <= last):
            extra = {name: x[:, :end] if name == _TYPES else x for name, x in media.items() if not seen}
            options = {cache_argument(self.model): cache, "use_cache": True, "logits_to_keep": 1}
            self.model(input_ids=token_ids[:, seen:end], **self._positions(seen, end, cache), **extra, **options)
            if end in wanted:
                path.keep(cache, end)
            seen = end
        return cache

    def _positions(self, start: int, end: int, cache: Any) -> dict[str, Tensor]:
        """Bamba does not count positions from its cache."""
        if cache.plan.shape.model_type != "bamba":
            return {}
        return {"position_ids": torch.arange(start, end, device=input_device(self.model))[None]}

    def _keep_row(self, root: bytes, cache: Any, row: int) -> None:
        (single,) = batching.split(cache, None, [row]) if count_rows(cache) > 1 else (cache,)
        tokens = single.history.tokens(1, length := count_tokens(single))[0].tolist()
        if UNKNOWN not in tokens:
            Path(self._shelf, root, tokens).keep(single, length)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, **kwargs: Any) -> Any:
        """What `model.generate` returns for these whole prompts. A batch must be padded on the left, with its mask."""
        for name, value in kwargs.items():
            is_input = isinstance(value, Tensor | Cache) and not name.endswith("token_id")
            if name.startswith("cache_") or (is_input and name not in ("attention_mask", _TYPES, *_MEDIA)):
                raise ValueError(f"A prefix store makes its own cache from token ids, and cannot take {name}.")
        mask = kwargs.get("attention_mask")
        pad, ends = (setting(self.model, (), kwargs, f"{kind}_token_id") for kind in ("pad", "eos"))
        ends = torch.as_tensor([] if ends is None else ends, dtype=torch.long, device="cpu").flatten()
        if mask is None:  # As transformers does, take the pad token for padding unless it also ends a reply.
            mask = torch.ones_like(input_ids) if pad is None or int(pad) in ends else input_ids != int(pad)
        mask = mask.long()
        if input_ids.ndim != 2 or not input_ids.numel() or mask.shape != input_ids.shape:
            raise ValueError("input_ids must be [batch, tokens] and not empty, and a mask must have the same shape.")
        if (mask.diff() < 0).any() or not mask[:, -1].all():
            raise ValueError("A prefix store needs padding on the left. Set the tokenizer's padding_side to 'left'.")
        media = {name: value for name in _MEDIA if (value := kwargs.pop(name, None)) is not None}
        if media and (len(input_ids) > 1 or not mask.all()):
            raise ValueError("A prefix store takes images and videos for one unpadded prompt at a time.")
        root, types = self._root(media), kwargs.pop(_TYPES, None)
        media |= {_TYPES: types} if media and types is not None else {}

        rows = [row[real.bool()].tolist() for row, real in zip(input_ids, mask, strict=True)]
        is_batch = len(rows) > 1 or not mask.all()
        if is_batch and min(map(len, rows)) == 1:  # Such a row has no state to join, so the batch is read whole.
            cache = self._new_cache()
        else:
            caches = [self._read(root, tokens, media, is_batch) for tokens in rows]
            cache = batching.concatenate(caches, mask[:, :-1])[0] if is_batch else caches[0]

        watcher = _KeepEnded(self, root, cache, ends)
        has_beams = (setting(self.model, (), kwargs, "num_beams") or 1) > 1
        if is_batch and not has_beams:
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), watcher])
        output = self.model.generate(input_ids, **kwargs | {"attention_mask": mask, cache_argument(self.model): cache})
        for row in range(0 if has_beams else count_rows(cache)):
            if row not in watcher.ended:
                self._keep_row(root, cache, row)
        return output
