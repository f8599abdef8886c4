"""`transformers serve`, in a process that has imported this package. By itself it would keep the state in FP32."""

import sys
from collections.abc import Sequence

from hf_stepquant.model.binding import marked_default

from ..loading import Source


def serve(model: str, arguments: Sequence[str], plan: str | None) -> None:
    if plan is not None or not marked_default(Source(model, None, "auto", None).config()):
        raise ValueError(
            "transformers' server packs a state only where a model's own plan is its default. Run hf-stepquant "
            "calibrate MODEL --default on the model's folder, and leave out --plan."
        )
    from transformers.cli.transformers import main

    sys.argv[1:] = ["serve", model, *arguments]
    main()
