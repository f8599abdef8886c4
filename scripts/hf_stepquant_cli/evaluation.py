"""The `eval` command."""

import os
import shlex
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

import hf_stepquant as sq
from hf_stepquant.cache import plan_for
from hf_stepquant.calibration.statistics import budgeted_part
from hf_stepquant.calibration.widths import can_meet
from hf_stepquant.data.questions import read_questions
from hf_stepquant.data.samples import check_segments
from hf_stepquant.evaluation import compare_answers, evaluate_plan, evaluate_recall, plot_drift, plot_recall, plot_sweep
from hf_stepquant.evaluation.contenders import SWEEP_BITS
from hf_stepquant.evaluation.quality import check_prompt_length
from hf_stepquant.model.binding import marked_default, marked_digest
from hf_stepquant.plan import StateShape

from .engines.target import Target
from .loading import Source, data_source, parse_attention
from .reporting import Report, table
from .statistics import read_statistics


def _budgets(statistics: sq.Statistics, part: StateShape) -> list[float]:
    return [bits for bits in SWEEP_BITS if can_meet(part, bits, None, statistics.widths[0])]


def _engine_sweep(target: Target, model: str, config: Any, source: str) -> tuple[list[sq.QuantPlan], list[str]]:
    """The very plans that `calibrate --statistics` would make for the engine, and its options for them."""
    statistics = read_statistics(source, model, config, "readout", {})
    target.check(statistics.shape)
    budgets = _budgets(statistics, statistics.shape.share(target.tensor_parallel))
    return [target.plan(config, statistics, x) for x in budgets], [*target.options(), "--statistics", source]


def _own_sweep(plan: sq.QuantPlan, source: str) -> tuple[list[sq.QuantPlan] | None, list[str]]:
    """The same for the plan at other budgets, if the statistics that made it lie beside it."""
    try:
        statistics = sq.Statistics.from_pretrained(source)
    except FileNotFoundError:
        return None, []
    impact = torch.stack([layer.impact for layer in plan.layers.values()])
    if plan.method != "readout" or not torch.equal(statistics.impact, impact):
        return None, []
    equal, processes = "equal_layers" in plan.calibration, plan.calibration.get("tensor_parallel")
    budgets = _budgets(statistics, budgeted_part(plan.shape, plan.method, equal, processes))
    plans = [statistics.plan(bits, equal_layers=equal, tensor_parallel=processes) for bits in budgets]
    return plans, [*["--equal-layers", "--tensor-parallel", str(processes)] * equal, "--statistics", source]


def run(
    source: Source,
    plan_source: str | None,
    attention: tuple[str | None, int | None],
    quality: dict[str, Any] | None,
    recall: dict[str, Any] | None,
    answers: dict[str, Any] | None,
    tasks: dict[str, Any] | None,
    batch_size: int,
    plots: Path | None,
    record: bool,
    target: Target,
) -> Report:
    """`quality`, `recall`, `answers` and `tasks` are the arguments of each kind of evaluation that was asked for."""
    config, home = source.config(), plan_source or source.name
    if record and not (os.path.isdir(home) and (plan_source or marked_digest(config))):
        raise ValueError("--record needs a plan in a local folder: the model's own, or one named by --plan.")
    if quality is not None:
        check_segments(config, quality["num_samples"], quality["seq_len"])
        check_prompt_length(quality["seq_len"], quality["prompt_length"])
        quality |= {name: data_source(quality[name]) for name in ("data", "calibration_data")}
    options: list[str] = []
    if quality is not None and quality["sweep"] and target.engine is not None:
        quality["sweep_plans"], options = _engine_sweep(target, source.name, config, home)
    if recall is not None:
        recall["calibration_data"] = data_source(recall["calibration_data"])
    if answers is not None:  # A mistake in this file should not surface after an hour of decoding.
        answers["data"] = data_source(answers["data"])
        if os.path.isfile(answers["data"]):
            list(read_questions(answers["data"]))
    if tasks is not None:
        from hf_stepquant.evaluation.harness import run_tasks
    if plots is not None:
        plots.mkdir(parents=True, exist_ok=True)

    common: dict[str, Any] = {"attention": parse_attention(config, *attention), "batch_size": batch_size}
    if record and common["attention"] and (answers or tasks):
        raise ValueError("--record describes the plan alone, so with --answers or --task it cannot take --attention.")

    model, common["tokenizer"] = source.load()
    common["plan"] = plan = plan_for(model, plan_source)
    report: Report = {"quality": None, "recall": None, "answers": None, "tasks": None, "plots": []}
    if tasks is not None:
        report["tasks"] = run_tasks(model, **tasks, **common)
    if answers is not None:
        report["answers"] = {"data": os.path.basename(answers["data"]), **compare_answers(model, **answers, **common)}
    if quality is not None:
        if quality["max_kl"] is not None and target.engine is None and quality["calibration_data"] is None:
            quality["sweep_plans"], options = _own_sweep(plan, home)
        report["quality"] = {**evaluate_plan(model, **quality, **common), "engine_options": options}
        if plots is not None:
            report["plots"] = [str(plot(report["quality"], plots)) for plot in (plot_sweep, plot_drift)]
    if recall is not None:
        report["recall"] = evaluate_recall(model, **recall, **common)
        if plots is not None:
            report["plots"].append(str(plot_recall(report["recall"], plots)))
    if record:
        plan = plan.with_evaluation(_headlines(report))
        plan.save_pretrained(home) if plan_source else sq.attach_to_folder(home, plan, marked_default(config))
    return report


def _headlines(report: Report) -> dict[str, str]:
    """The results as a card shows them."""
    lines = {}
    if quality := report["quality"]:
        ours, where = quality["states"][1], f"{quality['data']}, {quality['sequences']} × {quality['steps']} steps"
        lines[f"KL from the FP32 state on {where}"] = _estimate(ours["kl"], ".1e") + " nats a token"
        lines[f"Top-token agreement on {where}"] = _estimate(ours["agreement"], ".1%")
    if recall := report["recall"]:
        theirs, ours = (f"{state['recall']:.1%}" for state in recall["states"][:2])
        lines[f"Recall of {sum(recall['probes'])} pairs within {recall['length']} tokens"] = (
            f"{ours}, against {theirs} with FP32"
        )
    if answers := report["answers"]:
        for name, label, style in (("exact_match", "Exact match", ".1%"), ("mean_length", "Output tokens", ".0f")):
            ours, theirs = (format(answers[side][name], style) for side in ("packed", "fp32"))
            lines[f"{label} on {answers['data']}, {answers['prompts']} prompts"] = f"{ours}, against {theirs} with FP32"
    for task, metric, theirs, ours in _task_rows(report["tasks"]):
        lines[f"{task}: {metric}"] = f"{ours}, against {theirs} with FP32"
    return lines


def _task_rows(tasks: Report | None) -> list[list[str]]:
    if tasks is None:
        return []
    return [
        [task, metric, f"{value:.4g}", f"{tasks['packed'][task][metric]:.4g}"]
        for task, metrics in tasks["fp32"].items()
        for metric, value in metrics.items()
    ]


def _estimate(estimate: Report, style: str) -> str:
    """The value, and the wider side of its interval."""
    value, interval = estimate["value"], estimate["interval"]
    margin = "" if interval is None else f" ±{max(interval[1] - value, value - interval[0]):{style}}"
    return f"{value:{style}}{margin}"


def _show_quality(console: Console, quality: Report) -> None:
    rows = (
        [
            state["name"] + " *" * state["simulated"],
            f"{state['bits']:.2f}",
            _estimate(state["kl"], ".1e"),
            f"{state['worst_kl']['percent']:.1e}",
            _estimate(state["perplexity"], ".2f"),
            _estimate(state["agreement"], ".1%"),
        ]
        for state in quality["states"]
    )
    title = f"{quality['sequences']} sequences × {quality['steps']:,} decode steps of {quality['data']}"
    title += f", column {quality['column']}" * bool(quality["column"])
    caption = "KL is from the FP32 state, in nats a token, over all tokens and over the worst. ± is a 95% interval"
    caption += " over sequences, and for perplexity that of its difference from FP32's."
    caption += " * Simulated on an FP32 state." * any(state["simulated"] for state in quality["states"])
    console.print(table(title, ("State", "Bits", "KL", "Worst 1%", "Perplexity", "Same top"), rows, caption), "")
    if "max_kl" not in quality:
        return
    outcome = "passes: its KL is under" if quality["passed"] else "FAILS: its KL is over"
    sentence = f"This plan {outcome} {quality['max_kl']:g}, beyond the model's own noise of {quality['noise']:.1e}."
    console.print(sentence, style="bold" if quality["passed"] else "bold red")
    if not quality["engine_options"]:
        console.print("The sweep's plans were calibrated afresh, so its budgets hold only for plans from such text.")
    if (best := quality["smallest"]) is None:
        console.print(
            f"No {'larger ' * (not quality['passed'])}budget of the sweep has a KL under {quality['max_kl']:g}.",
            style="bold",
        )
        return
    options = f"--bits {best['budget']:g}" + " --method paper" * (best["group"] == "paper")
    options = f"{options} {shlex.join(quality['engine_options'])}".strip()
    console.print(f"The smallest budget with a KL under {quality['max_kl']:g}: {options}", style="bold")
    if best["kl"]["interval"] is None or best["kl"]["interval"][1] > quality["max_kl"]:
        console.print("Its interval is not wholly under that limit. More samples would settle it.")


def _show_recall(console: Console, recall: Report) -> None:
    rows = (
        [state["name"], f"{state['bits']:.2f}", *(f"{100 * x:.1f}" for x in (state["recall"], *state["by_distance"]))]
        for state in recall["states"]
    )
    title = f"Percent recalled of {sum(recall['probes']):,} pairs, by the most tokens since each was seen"
    console.print(table(title, ("State", "Bits", "All", *map(str, recall["distances"])), rows), "")


def show(console: Console, report: Report) -> None:
    if report["quality"]:
        _show_quality(console, report["quality"])
    if report["recall"]:
        _show_recall(console, report["recall"])
    if answers := report["answers"]:
        rows = (
            [label, f"{side['exact_match']:.1%}", f"{side['mean_length']:.1f}", str(side["at_limit"])]
            for label, side in (("FP32", answers["fp32"]), ("this plan", answers["packed"]))
        )
        headings = ("State", "Exact match", "Mean tokens", "At the limit")
        console.print(table(f"{answers['prompts']} prompts of {answers['data']}", headings, rows), "")
    if report["tasks"]:
        console.print(table("Harness tasks", ("Task", "Metric", "FP32", "This plan"), _task_rows(report["tasks"])), "")
    for part in filter(None, (report["quality"], report["recall"], answers)):
        for warning in part["warnings"]:
            console.print(f"Warning: {warning}", style="yellow")
    for path in report["plots"]:
        console.print(f"Drew {path}", soft_wrap=True)
