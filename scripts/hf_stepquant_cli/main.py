"""The commands and their options. Each imports its work late, so that `--help` need not wait for torch."""

import functools
import importlib
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from .options import (
    Attention,
    AttentionBits,
    Chat,
    Column,
    Data,
    Device,
    Drafts,
    Dtype,
    Engine,
    ForEngine,
    Given,
    Json,
    KvCacheDtype,
    MaxNewTokens,
    Method,
    Model,
    NumSamples,
    Plan,
    Plots,
    Revision,
    Seed,
    SeqLen,
    ServeOn,
    Server,
    Tokenizer,
    TrustTokenizerCode,
)
from .reporting import one_line_errors, run_command

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_GEOMETRIES = ["qwen3.8-27b", "kimi-linear-48b"]
_BATCHES = [1, 8, 32, 128, 512]
_MODEL_BATCHES = [1, 8, 32]
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def _in(panel: str, help: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **limits)


def _refuse_for_engine(given: Given, engine: Engine | None) -> None:
    given.refuse("drafts kv_cache_dtype serve_on", engine is None, "without --engine")
    given.refuse("drafts", engine is Engine.sglang, "on a plan for SGLang")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hf-stepquant {metadata.version('hf_stepquant')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print it.")] = False,
) -> None:
    """Bit-packed recurrent state for hybrid language models."""


@app.command(context_settings=_PASSING_ON)
def calibrate(
    context: typer.Context,
    model: Model,
    bits: Annotated[
        float | None,
        Option(help="Bits a state value, 2 to 12. 4 or 6 for the paper's. By default, the least from 6 that passes."),
    ] = None,
    check: Annotated[bool | None, Option(help="Decode the plan and judge it. On, except with --statistics.")] = None,
    max_kl: Annotated[
        float | None, Option(help="The most KL that passes, 0.001 by default. If given, failing gives status 1.")
    ] = None,
    method: Annotated[Method, Option(help="paper is STEPQuant as published.")] = "readout",
    window: Annotated[int | None, Option(help="Round once in this many tokens. By default, the best.")] = None,
    basis: Annotated[bool, Option(help="Hold GDN and Mamba2 states in a basis: more exact, but slower.")] = True,
    pivots: Annotated[int | None, Option(help="The paper's FP16 heads or rows. By default, its share.")] = None,
    output: Annotated[Path | None, Option(file_okay=False, help="A folder. By default, the model's own.")] = None,
    default: Annotated[bool | None, Option(help="Make plain generate() use the plan. By default, as it was.")] = None,
    statistics: Annotated[str | None, Option(help="An earlier calibration's folder, to use its measurements.")] = None,
    in_vllm: Annotated[
        bool, _in("The engine", "Run the model in vLLM, which gets all other options.", "--in-vllm")
    ] = False,
    engine: ForEngine = None,
    drafts: Drafts = 0,
    kv_cache_dtype: KvCacheDtype = "auto",
    serve_on: ServeOn = "cuda",
    equal_layers: Annotated[
        bool, _in("The engine", "Make each layer meet the budget by itself.", "--equal-layers")
    ] = False,
    tensor_parallel: Annotated[
        int | None, _in("The engine", "Its processes. By default 1, or up to 8 without --engine.", min=1)
    ] = None,
    push: Annotated[str | None, _in("Publishing", "Also push the plan alone to this Hub repository.")] = None,
    private: Annotated[bool, _in("Publishing", "Make a new repository private.", "--private")] = False,
    base_model: Annotated[str | None, _in("Publishing", "The Hub id for the card to name, if MODEL is local.")] = None,
    data: Data = None,
    column: Column = None,
    num_samples: NumSamples = 32,
    seq_len: SeqLen = 2048,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = "auto",
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    trust_tokenizer_code: TrustTokenizerCode = False,
    as_json: Json = False,
) -> None:
    """Make a plan and save it. The weights are not rewritten."""
    from .calibration import Source, Target, run, show

    if not in_vllm and (unknown := [word for word in (model, *context.args) if word.startswith("-")] + context.args):
        context.fail(f"No such option or argument: {unknown[0]}. vLLM's own options need --in-vllm.")
    given, engine = Given(context), engine or (Engine.vllm if in_vllm and method == "readout" else None)
    _refuse_for_engine(given, engine)
    given.refuse("device", in_vllm, "with --in-vllm")
    given.refuse("equal_layers", engine is Engine.sglang, "with --engine sglang, which lets layers differ")
    given.refuse("private base_model", push is None, "without --push")
    given.refuse("max_kl", check is False, "with --no-check")
    check = (statistics is None or max_kl is not None) if check is None else check
    loading = "in_vllm device dtype tokenizer trust_tokenizer_code"
    given.refuse(loading, statistics and not check, "with --statistics and no --check, since no model runs")
    source, hub = (
        Source(model, device, dtype, revision, tokenizer, trust_tokenizer_code),
        {"private": private or None, "base_model": base_model},
    )
    target = Target(engine and engine.value, serve_on, tensor_parallel or 1, drafts, kv_cache_dtype)
    budget = {"bits": bits, "window": window, "equal_layers": equal_layers, "tensor_parallel": tensor_parallel}
    measuring = {"method": method, "pivots": pivots, "basis": basis, "column": column, "seed": seed}
    measuring |= {"num_samples": num_samples, "seq_len": seq_len}
    arguments = source, data, statistics, target, output, default, push, hub, budget, measuring, given.named
    report = run_command(lambda: run(*arguments, check, max_kl, context.args if in_vllm else None), show, as_json)
    if max_kl is not None and not report["plan"]["check"]["passed"]:
        raise typer.Exit(1)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.", show_default=False)],
    plan: Plan = None,
    attention: Attention = None,
    attention_bits: AttentionBits = None,
    max_new_tokens: MaxNewTokens = 128,
    chat: Chat = False,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. By default, the model's own.")] = None,
    seed: Seed = 0,
    backend: Annotated[Literal["auto", "triton", "cpu", "reference"], Option(help="The kernels.")] = "auto",
    device: Device = None,
    dtype: Dtype = "auto",
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    trust_tokenizer_code: TrustTokenizerCode = False,
    as_json: Json = False,
) -> None:
    """Stream text from a packed state, then print its bytes and the speed."""
    from .generation import Source, run, show

    source = Source(model, device, dtype, revision, tokenizer, trust_tokenizer_code)
    arguments = source, prompt, sys.stderr if as_json else sys.stdout, max_new_tokens, chat, temperature, seed
    run_command(lambda: run(*arguments, (attention, attention_bits), plan=plan, backend=backend), show, as_json)


@app.command(context_settings=_PASSING_ON)
def serve(
    context: typer.Context,
    model: Model,
    plan: Plan = None,
    engine: Annotated[Server, Option(help="The server to run.")] = Server.vllm,
) -> None:
    """Run an OpenAI-compatible server on a packed state. All other options go to the engine's own `serve`."""
    module = (
        f"{__package__}.engines.transformers_server"
        if engine is Server.transformers
        else f"hf_stepquant_{engine.value}.serve"
    )
    with one_line_errors():
        importlib.import_module(module).serve(model, context.args, plan)


@app.command("eval")
def evaluate(
    context: typer.Context,
    model: Model,
    plan: Plan = None,
    attention: Attention = None,
    attention_bits: AttentionBits = None,
    plots: Plots = None,
    record: Annotated[bool, Option("--record", help="Keep the results in the plan's file and card.")] = False,
    batch_size: Annotated[int, Option(min=1, help="Probes decoded together.")] = 4,
    data: Data = None,
    column: Column = None,
    num_samples: NumSamples = 8,
    seq_len: SeqLen = 1024,
    prompt_length: Annotated[int, _in("Data", "Tokens of a segment that are read before decoding.", min=1)] = 64,
    seed: Seed = 0,
    baselines: Annotated[bool, _in("Comparing", "Measure the paper's method, baselines and ablations too.")] = True,
    sweep: Annotated[bool, _in("Comparing", "Measure and plot both methods at every budget.", "--sweep")] = False,
    max_kl: Annotated[float | None, _in("Comparing", "Fail over this KL, and name a budget under it.")] = None,
    calibration_data: Annotated[str | None, _in("Comparing", "For those plans. By default, more of --data.")] = None,
    engine: ForEngine = None,
    tensor_parallel: Annotated[int, _in("The engine", "Its processes.", min=1)] = 1,
    drafts: Drafts = 0,
    kv_cache_dtype: KvCacheDtype = "auto",
    serve_on: ServeOn = "cuda",
    recall: Annotated[
        bool, _in("Recall", "Measure the recall of earlier pairs of words, by distance.", "--recall")
    ] = False,
    recall_length: Annotated[int, _in("Recall", "Tokens in each of its --num-samples probes.", min=32)] = 4096,
    answers: Annotated[str | None, _in("Generating", "A file with the columns prompt and answer.")] = None,
    answer_pattern: Annotated[str | None, _in("Generating", "A regular expression that finds the answer.")] = None,
    task: Annotated[list[str] | None, _in("Generating", "An lm-eval task or YAML file. Can be repeated.")] = None,
    max_new_tokens: Annotated[int | None, _in("Generating", "By default 1024, or the task's own.", min=1)] = None,
    limit: Annotated[int | None, _in("Generating", "Use only this many prompts.", min=1)] = None,
    chat: Chat = False,
    stock_url: Annotated[str | None, _in("Two servers", "The address of one with the stock state.")] = None,
    packed_url: Annotated[str | None, _in("Two servers", "That of one with the plan. Both serve MODEL.")] = None,
    device: Device = None,
    dtype: Dtype = "auto",
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    trust_tokenizer_code: TrustTokenizerCode = False,
    as_json: Json = False,
) -> None:
    """Measure what a plan costs in quality, by decoding token by token.

    With --answers or --task, KL is measured only if --data or --sweep is given too. With --recall, only with --data.
    With the addresses of two servers, their replies to --data are compared, and no model is loaded.
    """
    if stock_url or packed_url:
        from .engines import servers

        used = (
            "model data column chat limit max_new_tokens batch_size answer_pattern max_kl stock_url packed_url as_json"
        )
        Given(context).refuse(" ".join(name for name in context.params if name not in used.split()), True, "on servers")
        if not run_command(lambda: servers.run(context.params), servers.show, as_json)["servers"]["passed"]:
            raise typer.Exit(1)
        return
    from .evaluation import Source, Target, run, show

    quality: dict[str, Any] | None = None
    probes: dict[str, Any] | None = None
    questions = tasks = None
    sweep = sweep or max_kl is not None
    if data is not None or max_kl is not None or (not recall and (sweep or not (answers or task))):
        quality = {"data": data, "num_samples": num_samples, "seq_len": seq_len, "prompt_length": prompt_length}
        quality |= {"seed": seed, "baselines": baselines, "calibration_data": calibration_data}
        quality |= {"column": column, "sweep": sweep, "max_kl": max_kl}
    if recall:
        probes = {"length": recall_length, "num_samples": num_samples, "seed": seed}
        probes |= {"baselines": baselines, "sweep": sweep, "calibration_data": calibration_data}
    if answers:
        questions = {"data": answers, "answer_pattern": answer_pattern, "chat": chat, "limit": limit}
        questions |= {"max_new_tokens": max_new_tokens or 1024}
    if task:
        length = max_new_tokens and {"max_gen_toks": max_new_tokens}
        tasks = {"tasks": task, "apply_chat_template": chat, "limit": limit, "gen_kwargs": length}
    given, calibrates = Given(context), baselines or (sweep and (recall or engine is None))
    _refuse_for_engine(given, engine)
    given.refuse("tensor_parallel", engine is None, "without --engine")
    given.refuse("engine", not (quality and sweep), "without a sweep of KL")
    given.refuse("column seq_len prompt_length", not quality, "unless KL is measured, as it is with --data")
    given.refuse("num_samples seed calibration_data plots", not (quality or recall), "unless KL or recall is measured")
    given.refuse("calibration_data", not calibrates, "when no other plan is calibrated")
    given.refuse("recall_length", not recall, "without --recall")
    given.refuse("answer_pattern", not answers, "without --answers")
    given.refuse("max_new_tokens limit chat", not (answers or task), "without --answers or --task")
    source = Source(model, device, dtype, revision, tokenizer, trust_tokenizer_code)
    plots = plots or (Path("stepquant-plots") if sweep or recall else None)
    arguments = source, plan, (attention, attention_bits), quality, probes, questions, tasks
    target = Target(engine and engine.value, serve_on, tensor_parallel, drafts, kv_cache_dtype)
    report = run_command(lambda: run(*arguments, batch_size, plots, record, target), show, as_json)
    if max_kl is not None and not report["quality"]["passed"]:
        raise typer.Exit(1)


@app.command()
def inspect(
    command: typer.Context,
    model_or_plan: Annotated[
        str, typer.Argument(help="A folder, Hub id, plan file, config.json or a name such as qwen3.8-27b.")
    ],
    plan: Plan = None,
    attention: Attention = None,
    attention_bits: AttentionBits = None,
    bits: Annotated[float | None, Option(help="Estimate a plan of this budget. 6 if the model has none.")] = None,
    method: Annotated[Method | None, Option(help="Estimate a plan of this method.")] = None,
    plots: Plots = None,
    requests: Annotated[int, _in("Memory", "Requests served at once.", min=1)] = 32,
    context: Annotated[int, _in("Memory", "Tokens in each request.", min=1)] = 4096,
    gpu_gib: Annotated[float, _in("Memory", "The memory to fit them in.", min=0, max=2**20)] = 80,
    weights_gib: Annotated[float | None, _in("Memory", "The size of quantised weights.", min=0, max=2**20)] = None,
    weight_bits: Annotated[float | None, _in("Memory", "Or their bits a weight.")] = None,
    prefill_chunk_size: Annotated[int | None, _in("Memory", "As passed to generate.", min=1)] = None,
    device: Annotated[Literal["cuda", "cpu"], _in("Memory", "What the model runs on.")] = "cuda",
    tensor_parallel: Annotated[int, _in("The engine", "Its processes, each with --gpu-gib.", min=1)] = 1,
    engine: Annotated[Engine, _in("The engine", "Predict what this one will log.")] = Engine.vllm,
    pool_gib: Annotated[float | None, _in("The engine", "Its memory for requests, if known.", min=0, max=2**20)] = None,
    host_gib: Annotated[float, _in("The engine", "Its host cache, for all its processes.", min=0, max=2**20)] = 0,
    shared_prefix: Annotated[int, _in("The engine", "Tokens of --context that all conversations share.", min=0)] = 0,
    drafts: Drafts = 0,
    kv_cache_dtype: KvCacheDtype = "auto",
    prefix_caching: Annotated[bool, _in("The engine", "Whether it caches prefixes.")] = True,
    dtype: Dtype = "auto",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show where a plan's bytes go, and plan memory. Loads no weights."""
    from .inspection import ENGINE_OPTIONS, Source, Target, run, show

    source, weights = Source(model_or_plan, None, dtype, revision), weights_gib and int(weights_gib * 2**30)
    sizes: dict[str, Any] = {"requests": requests, "context": context, "gpu_nbytes": int(gpu_gib * 2**30)}
    sizes |= {"weights_nbytes": weights, "weight_bits": weight_bits, "prefill_chunk_size": prefill_chunk_size}
    target = Target(
        engine.value, device, tensor_parallel, drafts, kv_cache_dtype, prefix_caching, pool_gib, host_gib, shared_prefix
    )
    given = Given(command)
    given.refuse("host_gib shared_prefix", not prefix_caching, "with --no-prefix-caching")
    is_served = "engine" in given.named or bool(given.changed(ENGINE_OPTIONS))
    given.refuse("requests prefill_chunk_size attention attention_bits", is_served and not as_json, "on an engine")
    arguments = source, plan, (attention, attention_bits), bits, method, plots, target, is_served, given
    run_command(lambda: run(*arguments, **sizes), functools.partial(show, is_served=is_served), as_json)


@app.command()
def doctor(
    device: Annotated[str | None, Option(help="By default, CUDA if there is one.")] = None, as_json: Json = False
) -> None:
    """Print versions and the backend chosen, and test its kernels."""
    from .doctor import run, show

    if not run_command(lambda: run(device), show, as_json)["healthy"]:
        raise typer.Exit(1)


@app.command()
def demo(as_json: Json = False) -> None:
    """Calibrate, save, reload and generate with two small bundled models."""
    from .demo import run, show

    run_command(run, show, as_json)


@app.command()
def bench(
    context: typer.Context,
    geometry: Annotated[list[str], Option(help="A model whose state update to time.")] = _GEOMETRIES,
    batch: Annotated[list[int], Option(min=1, help="A batch size for the update.")] = _BATCHES,
    model_batch: Annotated[list[int], Option(min=1, help="A batch size for the whole model.")] = _MODEL_BATCHES,
    update: Annotated[bool, Option(help="Time the state update alone.")] = True,
    model: Annotated[bool, Option(help="Time a whole model of random weights, which takes 3 GB.")] = True,
    device: Annotated[Literal["cpu", "cuda"] | None, Option(help="By default, CUDA if there is one.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, Option(help="The whole model's. By default, bfloat16 only on CUDA.")
    ] = None,
    bits: Annotated[float, Option(min=2, max=12, help="The budget of the plans.")] = 6,
    state_mib: Annotated[int, Option(min=1, help="State for each contender: more than any cache.")] = 128,
    rounds: Annotated[int, Option(min=2, help="Timed rounds, after one to warm up.")] = 5,
    as_json: Json = False,
) -> None:
    """Time the packed state against FP32 and BF16. Needs no weights. Options for sizes can be repeated."""
    from .bench import run, show

    given = Given(context)
    given.refuse("geometry batch state_mib", not update, "with --no-update")
    given.refuse("model_batch dtype", not model, "with --no-model")
    sizes = geometry if update else [], batch, model_batch if model else []
    run_command(lambda: run(*sizes, device, bits, state_mib, rounds, dtype), show, as_json)
