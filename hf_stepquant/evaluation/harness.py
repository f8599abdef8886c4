"""Running the generative tasks of EleutherAI's lm-evaluation-harness through the packed cache."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..cache import plan_for
from ..data.tokenizer import saved_tokenizer
from ..plan import QuantPlan

try:
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
except ModuleNotFoundError as error:
    raise ImportError("The harness is not installed. Run: pip install 'hf_stepquant[lm-eval]'") from error

_NEVER_READS = (
    "log-likelihoods in one pass, which never reads the cache, so every plan would look perfect. Use a task whose "
    "output_type is generate_until."
)


class _GenerativeLM(HFLM):
    """The harness's own model, with options added to each `generate` call."""

    def __init__(self, model: Any, tokenizer: Any, batch_size: int, **cache_options: Any) -> None:
        super().__init__(model, backend="causal", tokenizer=tokenizer, batch_size=batch_size)
        self._cache_options = cache_options

    def _model_generate(self, *args: Any, **kwargs: Any) -> Any:
        return super()._model_generate(*args, **{**kwargs, **self._cache_options})


def run_tasks(
    model: Any,
    tasks: Sequence[str],
    *,
    plan: QuantPlan | str | os.PathLike[str] | None = None,
    attention: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    batch_size: int = 4,
    **options: Any,
) -> dict[str, Any]:
    """Each task's metrics, under "fp32" and "packed".

    Args:
        tasks: Names from the harness, or paths of task files in YAML.
        options: For `lm_eval.simple_evaluate`, such as `limit`, `apply_chat_template` and `gen_kwargs`.
    """
    plan, tokenizer = plan_for(model, plan), tokenizer or saved_tokenizer(model)
    manager = TaskManager(include_defaults=not all(map(os.path.isfile, tasks)))  # Its index takes a while to build.
    if unknown := [task for task in tasks if task not in manager.all_tasks and not os.path.isfile(task)]:
        raise ValueError(f"{unknown[0]!r} is neither a task of the harness nor a file. `lm-eval ls tasks` lists them.")
    for name, task in manager.load(list(tasks))["tasks"].items():
        if task.get_config("output_type") != "generate_until":
            raise ValueError(f"The task {name!r} scores {_NEVER_READS}")

    def run(name: str, **cache_options: Any) -> dict[str, Any]:
        subject = _GenerativeLM(model, tokenizer, batch_size, **cache_options)
        # The harness keeps responses by their requests alone, so each state format needs a file of its own.
        own = {"use_cache": f"{options['use_cache']}_{name}"} if options.get("use_cache") else {}
        results = lm_eval.simple_evaluate(subject, tasks=list(tasks), task_manager=manager, **options | own)["results"]
        return {
            task: {key.removesuffix(",none"): float(x) for key, x in metrics.items() if "," in key and x != "N/A"}
            for task, metrics in results.items()
        }

    digest = hashlib.sha256(repr((plan.digest, attention)).encode()).hexdigest()[:16]
    return {
        "fp32": run("fp32", cache_implementation="dynamic", cache_config=None),
        "packed": run(digest, cache_implementation="stepquant", cache_config={"plan": plan, "attention": attention}),
    }
