"""The vLLM plugin: all that touches vLLM's internals. Internal to hf_stepquant.

vLLM imports this module in every process, asked for or not, so it imports nothing more until a config has the option.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

OPTION = "stepquant"
OLDEST, NEWEST = (0, 32), (0, 35)


def option_of(config: Any) -> Any:
    """What `additional_config` asks for, or `None` if it asks for the stock state."""
    extra = config.additional_config
    option = extra.get(OPTION) if isinstance(extra, dict) else None
    return None if option is False else option


def _is_supported() -> bool:
    return OLDEST <= tuple(sys.modules["vllm"].__version_tuple__[:2]) <= NEWEST


def check_version() -> None:
    if not _is_supported():
        raise ValueError(
            "STEPQuant supports vLLM {}.{} to {}.{}, and this is {}. Install one of those, or upgrade "
            "hf_stepquant.".format(*OLDEST, *NEWEST, sys.modules["vllm"].__version__)
        )


def _shield_llvmlite() -> None:
    """On a CPU, vLLM 0.33 calls `vars` on every global of every module, and fails on llvmlite's library object. Our CPU
    kernels load that, so an engine could not start after a calibration or another engine."""
    if (ffi := sys.modules.get("llvmlite.binding.ffi")) is not None:
        getattr(ffi.lib, "_fntab", {})["__dict__"] = {}


def _check(config: Any) -> None:
    _shield_llvmlite()
    if isinstance(option_of(config), os.PathLike):  # vLLM hashes the option as JSON.
        config.additional_config = {**config.additional_config, OPTION: os.fspath(option_of(config))}
    if option_of(config) is not None:
        check_version()
        from .startup import check_once

        check_once(config)


def _prepare_worker(_: Any, vllm_config: Any, *__: Any, **___: Any) -> None:
    if option_of(vllm_config) is not None or f"{__name__}.worker" in sys.modules:
        from .worker import prepare

        prepare(vllm_config)


def _announce(_: Any, vllm_config: Any, kv_cache_config: Any, *__: Any, **___: Any) -> None:
    if option_of(vllm_config) is not None:
        from .startup import announce

        announce(vllm_config, kv_cache_config)


def _unpad_first_tokens(scheduler: Any, step: Any) -> None:
    """Take back the placeholder drafts with which vLLM pads a one-token prompt that joins running requests.

    One of its model runners would take that row for a running request, and read the state that an earlier request left
    in its page. The other would take the placeholders into the state for good.
    """
    drafts = step.scheduled_spec_decode_tokens
    if drafts and option_of(scheduler.vllm_config) is not None:
        for request in [request for request in drafts if scheduler.requests[request].num_computed_tokens == 0]:
            padding = len(drafts.pop(request))
            step.num_scheduled_tokens[request] -= padding
            step.total_num_scheduled_tokens -= padding


def run_before(owner: type, name: str, hook: Callable[..., None]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        hook(*arguments, **keywords)
        return stock(*arguments, **keywords)

    setattr(owner, name, wrapper)


@functools.cache
def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.config import VllmConfig

    _shield_llvmlite()
    run_before(VllmConfig, "__post_init__", _check)
    if _is_supported():
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.worker.worker_base import WorkerBase

        run_before(Scheduler, "_update_after_schedule", _unpad_first_tokens)
        run_before(Scheduler, "__init__", _announce)
        run_before(WorkerBase, "__init__", _prepare_worker)
