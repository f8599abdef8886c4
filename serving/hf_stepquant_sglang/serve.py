"""`sglang serve`, with the variable set that turns the plugin on."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence

from . import NAME, VARIABLE, check_version, option


def serve(model: str, arguments: Sequence[str], plan: str | None) -> None:
    if importlib.util.find_spec("sglang") is None:
        raise ImportError("This needs SGLang. Install it with pip install 'hf_stepquant[sglang]'.")
    check_version()
    if not importlib.metadata.entry_points(group="sglang.srt.plugins", name=NAME):
        raise ImportError("SGLang finds its plugins among installed packages. Install hf_stepquant again with pip.")
    if (allowed := os.environ.get("SGLANG_PLUGINS")) and NAME not in map(str.strip, allowed.split(",")):
        raise ValueError(f"SGLANG_PLUGINS leaves out {NAME}, so the state would stay dense. Add it there.")
    if plan is not None or option() is None:
        os.environ[VARIABLE] = plan or "1"

    from sglang.cli.main import main

    sys.argv[1:] = ["serve", "--model-path", model, *arguments]
    main()
