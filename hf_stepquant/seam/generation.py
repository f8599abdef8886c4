"""Teaching `generate` the name "stepquant"."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.generation import configuration_utils

from .binding import get_plan
from .bypass import check_layers
from .cache import StepQuantRecurrentCache, resolve_plan
from .patching import wrap

NAME = "stepquant"
_OPTIONS = ("plan", "backend", "max_cache_len", "offloading", "side_stream")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")


def install() -> None:
    module: Any = configuration_utils
    if NAME not in module.ALL_CACHE_IMPLEMENTATIONS:
        module.ALL_CACHE_IMPLEMENTATIONS += (NAME,)
    wrap(GenerationMixin, "_prepare_cache_for_generation", _prepare_cache)
    wrap(GenerationConfig, "get_generation_mode", _check_mode)
    wrap(GenerationMixin, "generate", _refuse_custom_loop)
    wrap(GenerationMixin, "_assisted_decoding", _stop_recording_afterwards)


def _refuse_custom_loop(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(kwargs.get("custom_generate"), str):
        names = (
            getattr(c, "cache_implementation", None) for c in (kwargs.get("generation_config"), model.generation_config)
        )
        if kwargs.get("cache_implementation", next(filter(None, names), None)) == NAME:
            raise ValueError(
                "The stepquant cache cannot serve custom_generate, whose code may build an FP32 cache of its own. If "
                "that code takes a cache, pass it a StepQuantRecurrentCache instead of cache_implementation."
            )
    return stock(model, *args, **kwargs)


def _stop_recording_afterwards(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stock layers go on recording, so a later turn on the same cache would keep a record of each token."""
    layers = (layer for key in _packed_keys(kwargs) for layer in kwargs[key].layers)
    idle = [layer for layer in layers if getattr(layer, "record_past", None) is False]
    try:
        return stock(*args, **kwargs)
    finally:
        for layer in idle:
            layer.record_past = False


def _packed_keys(arguments: dict[str, Any]) -> list[str]:
    """Where a packed cache is among the arguments. Its name depends on the version of transformers."""
    return [key for key, value in arguments.items() if isinstance(value, StepQuantRecurrentCache)]


def _check_mode(stock: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    mode = stock(generation_config, *args, **kwargs)
    if generation_config.cache_implementation == NAME and mode.value not in _MODES:
        raise ValueError(
            f"The stepquant cache cannot serve {mode.value.replace('_', ' ')}, which runs code from the Hub. Use "
            "greedy search, sampling or beam search, or another cache."
        )
    return mode


def _prepare_cache(
    stock: Callable[..., Any],
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    named, given = generation_config.cache_implementation == NAME, _packed_keys(model_kwargs)
    if not named and not given:
        return stock(model, generation_config, model_kwargs, *args, **kwargs)
    _check_settings(generation_config)
    options = dict(generation_config.cache_config or {}) if named else {}
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise ValueError(f"The stepquant cache has no option {unknown[0]!r}. cache_config takes {_OPTIONS}.")

    if given:
        cache = model_kwargs[given[0]]
        if options.get("plan") is not None and resolve_plan(model.config, options["plan"]) != cache.plan:
            raise ValueError("The cache holds another plan than the one in cache_config. Pass only one of the two.")
        check_layers(model, cache.plan.shape)
        if named:  # Stock refuses a name beside a cache, but here they agree.
            generation_config = copy.copy(generation_config)
            generation_config.cache_implementation = None
        return stock(model, generation_config, model_kwargs, *args, **kwargs)

    if options.get("plan") is None:
        options["plan"] = get_plan(model)
    cache = StepQuantRecurrentCache(model.config, **options)
    check_layers(model, cache.plan.shape)
    # The stock method builds a DynamicCache for a name that it doesn't know.
    result = stock(model, generation_config, model_kwargs, *args, **kwargs)
    (key,) = (key for key, value in model_kwargs.items() if isinstance(value, DynamicCache))
    replaced = model_kwargs[key].layers[cache.plan.shape.layers[0]]
    if hasattr(replaced, "recurrent_states_to_keep") and replaced.record_past:  # The model drafts for another.
        cache.activate_past_recording(recurrent_states_to_keep=replaced.recurrent_states_to_keep)
    model_kwargs[key] = cache
    return result


def _check_settings(generation_config: Any) -> None:
    if generation_config.use_cache is False:
        raise ValueError("The stepquant cache cannot serve use_cache=False, which keeps no state. Pass use_cache=True.")
    if generation_config.guidance_scale not in (None, 1):
        raise ValueError(
            "The stepquant cache cannot serve guidance_scale: classifier-free guidance keeps a second, FP32 state of "
            "its own. Leave out guidance_scale, or use another cache."
        )
