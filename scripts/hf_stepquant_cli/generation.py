"""The `generate` command."""

import time
from typing import Any, TextIO

import torch
from rich.console import Console
from transformers import TextStreamer

from hf_stepquant.evaluation.answers import encode_prompt, end_tokens
from hf_stepquant.model.calling import cache_argument, input_device

from .loading import Source, parse_attention
from .reporting import Report, printable, size


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, stream: TextIO, ends: set[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stream, self.ends, self.text = stream, ends, ""
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        if self.next_tokens_are_prompt or int(value[0]) not in self.ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        print(printable(text), end="\n" if stream_end else "", file=self.stream, flush=True)


def run(
    source: Source,
    prompt: str,
    stream: TextIO,
    max_new_tokens: int,
    chat: bool,
    temperature: float | None,
    seed: int,
    attention: tuple[str | None, int | None],
    **cache_config: Any,
) -> Report:
    cache_config["attention"] = parse_attention(source.config(), *attention)
    model, tokenizer = source.load()
    token_ids = torch.tensor([encode_prompt(tokenizer, prompt, chat)], device=input_device(model))
    sampling: dict[str, Any] = {} if temperature is None else {"do_sample": temperature > 0}
    if temperature:
        sampling["temperature"] = temperature
    ends = end_tokens(model, tokenizer, chat)
    torch.manual_seed(seed)
    output = model.generate(
        token_ids,
        attention_mask=torch.ones_like(token_ids),
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(ends) or None,
        streamer=(streamer := _TimedStreamer(tokenizer, stream, ends)),
        cache_implementation="stepquant",
        cache_config=cache_config,
        return_dict_in_generate=True,
        **sampling,
    )
    # The clock starts after the first decode step, which may compile a kernel.
    cache, times = output[cache_argument(model)], streamer.times[2:]
    return {
        "text": streamer.text,
        "new_tokens": len(streamer.times) - 1,
        "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        "state_nbytes": cache.state_nbytes,
        "fp32_nbytes": 4 * cache.plan.shape.values,
        "backend": cache.backend,
    }


def show(console: Console, report: Report) -> None:
    nbytes, fp32, speed = report["state_nbytes"], report["fp32_nbytes"], report["tokens_per_second"]
    console.print(f"\nState: {nbytes:,} bytes, {fp32 / nbytes:.2f}× smaller than the {size(fp32)} of FP32.")
    rate = "too few to time" if speed is None else f"{speed:.1f} a second"
    console.print(f"Tokens: {report['new_tokens']}, {rate}, on the {report['backend']} backend.")
