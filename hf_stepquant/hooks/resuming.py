"""`generate` on a cache that has read something. transformers skips as many tokens as the cache has, unchecked."""

from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

from ..layers.hybrid import attention_layers, packed_layers
from ..layers.recording import count_rows, count_tokens
from ..model.history import PADDING, UNKNOWN

_READS_CHUNKS_AGAIN = Version(transformers.__version__) < Version("5.27")


def setting(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """A generation option, from the first place in a call of `generate` that has it."""
    configs = (kwargs.get("generation_config"), *args[1:2], model.generation_config)
    found = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((value for value in found if value is not None), None))


def inferred_mask(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], token_ids: Tensor) -> Tensor:
    """As transformers does, take the pad token for padding unless it also ends a reply."""
    pad, ends = (setting(model, args, kwargs, f"{kind}_token_id") for kind in ("pad", "eos"))
    if pad is None or token_ids.ndim != 2 or int(pad) in torch.as_tensor([] if ends is None else ends):
        return torch.ones(token_ids.shape[:2], dtype=torch.long, device=token_ids.device)
    return (token_ids != int(pad)).long()


def _completed_mask(model: Any, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any], prompt: Tensor) -> Any:
    """The call's mask, or one that is made for it, with all the padding that the cache knows of."""
    history, seen, mask = cache.history, count_tokens(cache), kwargs.get("attention_mask")
    copies = count_rows(cache) // len(prompt)
    if mask is None and prompt.shape[1] > seen:
        mask, read = inferred_mask(model, args, kwargs, prompt), history.tokens(count_rows(cache), seen)[::copies]
        mask[:, :seen] = torch.where(read == UNKNOWN, mask[:, :seen].cpu(), read != PADDING)
        mask[:, -1] |= prompt.shape[1] == seen + 1  # A lone new token is the last that the model chose, whatever it is.
    if mask is None or mask.shape[1] not in (prompt.shape[1], seen + prompt.shape[1]) or mask.shape[1] <= seen:
        return mask
    token_ids = prompt.repeat_interleave(copies, 0) if prompt.ndim == 2 else None
    is_real = history.without_fillers(mask.cpu().repeat_interleave(copies, 0) != 0, token_ids, seen)[::copies]
    if not is_real[:, -1].all():
        raise ValueError(
            "A row of the prompt ends in padding, so generate has no token to go on from. Pad each row's new tokens on "
            "their left, and leave out rows that have ended with cache.batch_select_indices."
        )
    if cache.is_compileable and attention_layers(cache.layers) and not is_real[:, seen:].all():
        raise ValueError("With max_cache_len, a later turn cannot have padding. Leave it out, or split the cache.")
    return is_real.to(mask)


def prepare_turn(model: Any, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise unless the prompt continues the cache. Then add what it lacks: a mask to `kwargs`, or rows to the cache."""
    cache.history.require_sound()
    seen, rows = count_tokens(cache), count_rows(cache)
    given = (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    prompt = next((x for x in given if x is not None), None)
    is_drafting = any(layer.record_past for layer in packed_layers(cache.layers).values())
    if not seen or is_drafting:  # An assistant's mistakes are caught by the model that it drafts for.
        return
    if prompt is None:
        raise ValueError(f"The cache has read {seen} tokens, so generate needs them and at least one more.")
    copies = max(setting(model, args, kwargs, name) or 1 for name in ("num_beams", "num_return_sequences"))
    if rows not in (len(prompt), len(prompt) * copies):
        raise ValueError(f"The cache has {rows} rows, and the prompt has {len(prompt)}.")

    length = prompt.shape[1]
    mask = kwargs["attention_mask"] = _completed_mask(model, cache, args, kwargs, prompt)
    if mask is None or mask.shape[1] != seen + length:  # With such a mask, transformers takes all tokens as new.
        if mask is not None and mask.shape[1] != length:
            raise ValueError(f"The attention mask covers {mask.shape[1]} tokens, and the prompt has {length}.")
        if prompt.ndim == 2:
            cache.history.check_prompt(rows, seen, prompt, mask)
        if length <= seen:
            raise ValueError(
                f"The cache has read {seen} tokens, and the prompt has {length}. generate needs all of those and at "
                "least one more."
            )
        # Earlier versions of transformers read the whole prompt again in chunks, or where no layer counts tokens.
        if _READS_CHUNKS_AGAIN and setting(model, args, kwargs, "prefill_chunk_size"):
            kwargs["prefill_chunk_size"] = None
        if not any(hasattr(layer, "get_seq_length") for layer in cache.layers):
            cache.history.repeated = seen
    if rows < len(prompt) * copies:
        cache.batch_repeat_interleave(copies)
    cache.history.fit_offsets(len(prompt))
