"""`generate` on a cache that has read something. transformers skips as many tokens as the cache has, unchecked."""

from typing import Any

import transformers
from packaging.version import Version

from ..layers.hybrid import packed_layers
from ..layers.recording import count_rows, count_tokens, own_mask

_READS_CHUNKS_AGAIN = Version(transformers.__version__) < Version("5.27")


def setting(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """A generation option, from the first place in a call of `generate` that has it."""
    configs = (kwargs.get("generation_config"), *args[1:2], model.generation_config)
    found = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((value for value in found if value is not None), None))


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

    length, mask = prompt.shape[1], kwargs.get("attention_mask")
    if mask is None and cache.history.has_padding and length > seen:
        mask = kwargs["attention_mask"] = own_mask(cache, length - seen, prompt.device)[:: rows // len(prompt)]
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
