"""Teaching `generate` the name "stepquant"."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.generation import configuration_utils

from ..cache import StepQuantRecurrentCache, resolve_plan
from ..layers.attention import attention_options, within_tokens
from ..layers.intercept import intercept
from ..layers.recording import count_rows, count_tokens
from ..model import patches
from ..model.binding import get_plan, has_plan, packs_by_default
from ..model.checks import check_layers
from ..model.families import state_shape
from ..model.history import History, active
from ..model.likeness import warn_of_other_weights
from ..model.patching import update_importers
from .endings import around_sampling
from .resuming import prepare_turn, setting

logger = logging.getLogger("hf_stepquant")

NAME = "stepquant"
_OPTIONS = ("plan", "backend", "max_cache_len", "offloading", "side_stream", "attention")
_TOLD = "_stepquant_told_unused"
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")


def install() -> None:
    patches.install(
        {
            "Mixin.generate": _generate,
            "._prepare_cache_for_generation": _prepare_cache,
            ".get_generation_mode": _check_mode,
            "._sample": around_sampling,
            "._assisted_decoding": _assist,
            ".init_continuous_batching": _point_to_vllm,
        }
    )
    module: Any = configuration_utils
    # Register the name only if the cache can be built. Otherwise the name would silently give a stock cache.
    if patches.GENERATING not in patches.PROBLEMS and NAME not in (names := module.ALL_CACHE_IMPLEMENTATIONS):
        update_importers("transformers", names, (*names, NAME))


def _chosen_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The cache that a call of `generate` is given or names, if any."""
    given = (value for value in kwargs.values() if isinstance(value, Cache))
    return next(given, setting(model, args, kwargs, "cache_implementation"))


def _refuse_custom_loop(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (chosen := _chosen_cache(model, args, kwargs)) == NAME or (chosen is None and packs_by_default(model)):
        raise ValueError(
            "The stepquant cache cannot serve custom_generate, whose code may build an FP32 cache of its own. If "
            "that code takes a cache, pass it a StepQuantRecurrentCache instead of cache_implementation."
        )


def _own_loop(custom: Callable[..., Any], *args: Any, model: Any, **kwargs: Any) -> Any:
    _refuse_custom_loop(model, args, kwargs)
    return custom(*args, model=model, **kwargs)


def guard_own_loop(model: Any) -> None:
    """Check the cache in a folder's own custom_generate too, which `from_pretrained` puts in the method's place."""
    if isinstance(custom := vars(model).get("generate"), functools.partial):
        model.generate = functools.partial(_own_loop, custom.func, **custom.keywords)


def _generate(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(kwargs.get("custom_generate"), str):
        _refuse_custom_loop(model, args, kwargs)
    elif _chosen_cache(model, args, kwargs) is None and isinstance(model, PreTrainedModel) and has_plan(model):
        if packs_by_default(model):
            if kwargs.get("use_cache") is not False:
                kwargs["cache_implementation"] = NAME
        elif not vars(model).get(_TOLD):
            vars(model)[_TOLD] = True
            logger.warning(
                "This model has a STEPQuant plan, but is generating with an FP32 state. Pass "
                'cache_implementation="%s", or make that its default with attach(model, plan, default=True).',
                NAME,
            )
    chosen = _chosen_cache(model, args, kwargs)
    if (is_given := isinstance(chosen, StepQuantRecurrentCache)) or chosen == NAME:
        patches.require(patches.GENERATING)
    if is_given:
        prepare_turn(model, chosen, args, kwargs)
    elif chosen == NAME:
        intercept(state_shape(model.config).model_type)
    # transformers works out the positions of images before it makes a cache, so a new cache's history starts here.
    reset = active.set(chosen.history if is_given else History() if chosen == NAME else None)
    try:
        return stock(model, *args, **kwargs)
    finally:
        active.reset(reset)
        if is_given:
            chosen.history.repeated = 0
            chosen.history.fit_offsets(count_rows(chosen))


def _point_to_vllm(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if has_plan(model) or _chosen_cache(model, (None, *args), kwargs) == NAME:
        raise ValueError(
            "transformers' continuous batching, which generate_batch uses, cannot serve a recurrent state. vLLM can, "
            "with a packed one: run hf-stepquant serve MODEL."
        )
    return stock(model, *args, **kwargs)


def _assist(stock: Callable[..., Any], model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers gives the first pass the whole prompt, whatever the cache has read. It also leaves the recording on,
    so a later turn would keep a record of every token."""
    for cache in (kwargs[key] for key in _packed_keys(kwargs)):
        mask = kwargs.get("attention_mask")
        if mask is None or mask.shape[1] == input_ids.shape[1]:
            cache.history.repeated = count_tokens(cache)
    layers = (layer for key in _packed_keys(kwargs) for layer in kwargs[key].layers)
    idle = [layer for layer in layers if getattr(layer, "record_past", None) is False]
    try:
        return stock(model, input_ids, *args, **kwargs)
    finally:
        for key in _packed_keys(kwargs):
            kwargs[key].history.repeated = 0
        for layer in idle:
            layer.record_past = False


def _packed_keys(arguments: dict[str, Any]) -> list[str]:
    """Where a packed cache is among the arguments. Its name depends on the version of transformers."""
    return [key for key, value in arguments.items() if isinstance(value, StepQuantRecurrentCache)]


def _check_mode(stock: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    mode = stock(generation_config, *args, **kwargs)
    if active.get() is not None and mode.value == "assisted_generation":
        patches.require(patches.ASSISTING)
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
        if options.get("attention") is not None and within_tokens(
            attention_options(options["attention"])
        ) != within_tokens(cache.attention):
            raise ValueError(
                "The cache has other attention options than those in cache_config. Pass only one of the two."
            )
        check_layers(model, cache.plan.shape)
        warn_of_other_weights(cache.plan, model)
        cache.history.is_given = True
        if named:  # Stock refuses a name beside a cache, but here they agree.
            generation_config = copy.copy(generation_config)
            generation_config.cache_implementation = None
        return stock(model, generation_config, model_kwargs, *args, **kwargs)

    if options.get("plan") is None:
        options["plan"] = get_plan(model)
    if options.get("max_cache_len") is None and (length := getattr(generation_config, "max_cache_len", None)):
        options["max_cache_len"] = max(length, generation_config.max_length - 1)  # As for the stock static cache.
    cache = StepQuantRecurrentCache(model.config, **options)
    cache.history = active.get() or cache.history
    check_layers(model, cache.plan.shape)
    warn_of_other_weights(cache.plan, model)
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
