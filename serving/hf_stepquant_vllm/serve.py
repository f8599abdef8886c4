"""`vllm serve`, with the option added to whatever `additional_config` its arguments and their files give."""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import OPTION, check_version


def check_plugin() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("This needs vLLM. Install it with pip install 'hf_stepquant[vllm]'.")
    from vllm import envs

    check_version()
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name=OPTION):
        raise ImportError("vLLM finds its plugins among installed packages. Install hf_stepquant again with pip.")
    if envs.VLLM_PLUGINS is not None and OPTION not in envs.VLLM_PLUGINS:
        raise ValueError(f"VLLM_PLUGINS leaves out {OPTION}, so the state would stay dense. Add it there.")


def serve(model: str, arguments: Sequence[str], plan: str | None) -> None:
    check_plugin()
    from pydantic import ValidationError
    from vllm.entrypoints.cli.main import main

    from . import patches

    def add_option(stock: Callable[..., Any], command: Any, parsed: Any) -> Any:
        given = parsed.additional_config or {}
        parsed.additional_config = {**given, OPTION: plan or given.get(OPTION) or True}
        return stock(command, parsed)

    patches.for_command(add_option)
    sys.argv[1:] = ["serve", model, *arguments]
    try:
        main()
    except ValidationError as error:  # pydantic wraps a refusal in several lines of its own.
        raise error.errors()[0].get("ctx", {}).get("error", error) from None
