import json

import pytest

from ..helpers import mixed_plan
from .test_answers import PROMPTS

pytest.importorskip("lm_eval")

from hf_stepquant.evaluation.harness import run_tasks


@pytest.fixture
def task(tmp_path, continuation):
    """Writes a task whose answers are what the FP32 state generates."""
    rows = [{"prompt": prompt, "answer": continuation(prompt, 16)} for prompt in PROMPTS]
    (tmp_path / "rows.json").write_text(json.dumps(rows))

    def write(output_type, metric):
        settings = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path)},
            "test_split": "test",
            "output_type": output_type,
            "doc_to_text": "prompt",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["never written"], "max_gen_toks": 16, "do_sample": False},
            "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        }
        (tmp_path / "local.yaml").write_text(json.dumps(settings))
        return str(tmp_path / "local.yaml")

    return write


def test_a_generative_task_runs_through_the_packed_cache(model, task):
    results = run_tasks(model, [task("generate_until", "exact_match")], plan=mixed_plan(model, "paper", widths=(2,)))
    assert results["fp32"]["local"]["exact_match"] == 1 > results["packed"]["local"]["exact_match"]


def test_a_log_likelihood_task_is_refused(model, task):
    with pytest.raises(ValueError, match="never reads the cache"):
        run_tasks(model, [task("loglikelihood", "acc")])


@pytest.mark.slow
def test_an_unknown_task_is_named(model):
    with pytest.raises(ValueError, match="'gsm9k' is neither a task"):
        run_tasks(model, ["gsm9k"])
