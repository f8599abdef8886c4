"""Whole generated answers, with the FP32 state and with a plan. A damaged state shows first as longer outputs."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.utils.logging import tqdm

from ..cache import plan_for
from ..data.questions import read_questions, same_answer
from ..data.tokenizer import saved_tokenizer
from ..model.calling import evaluating, input_device
from ..plan import QuantPlan

LONGER = 1.1
_REPLY = "The end of a reply"


def encode_prompt(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    if not (token_ids := tokenizer(prompt, add_special_tokens=not chat)["input_ids"]):
        raise ValueError("The prompt is empty. Pass some text.")
    return token_ids


def end_tokens(model: Any, tokenizer: Any, chat: bool) -> set[int]:
    """The tokens that end an answer. They include the one with which the chat template closes a turn, which the model
    and the tokenizer may not list."""
    named = model.generation_config.eos_token_id
    ends = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id} - {None}
    if chat:
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
        closing = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_REPLY)[2]
        tokens = tokenizer(closing, add_special_tokens=False)["input_ids"]
        ends.update([token for token in tokens if token in tokenizer.added_tokens_decoder][:1])
    return ends


def _generate(model: Any, prompts: Sequence[list[int]], ends: set[int], **options: Any) -> list[list[int]]:
    """Each prompt's greedy continuation, up to and with its end token."""
    rows = [torch.tensor(prompt, device=input_device(model)) for prompt in prompts]
    token_ids, mask = (pad_sequence(x, True, padding_side="left") for x in (rows, list(map(torch.ones_like, rows))))
    greedy = {"do_sample": False, "num_beams": 1, "eos_token_id": sorted(ends) or None, "pad_token_id": 0}
    outputs = model.generate(token_ids, attention_mask=mask, **greedy, **options)[:, mask.shape[1] :].tolist()
    return [output[: next((i + 1 for i, token in enumerate(output) if token in ends), None)] for output in outputs]


def compiled(answer_pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if answer_pattern is None else re.compile(answer_pattern)
    except re.error as error:
        raise ValueError(f"The answer pattern is not a regular expression: {error}.") from error


def extract(text: str, pattern: re.Pattern[str] | None) -> str:
    if pattern is None:
        return text.strip()
    matches = list(pattern.finditer(text))
    return (matches[-1][min(pattern.groups, 1)] or "").strip() if matches else ""


def compare_answers(
    model: Any,
    data: Any,
    *,
    plan: QuantPlan | str | os.PathLike[str] | None = None,
    attention: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    max_new_tokens: int = 1024,
    chat: bool = False,
    answer_pattern: str | None = None,
    limit: int | None = None,
    batch_size: int = 4,
) -> dict[str, Any]:
    """Exact match and output length under greedy decoding, for FP32 and for the plan.

    Args:
        data: A file, a dataset or records, with the columns `prompt` and `answer`.
        chat: Put each prompt through the chat template, as a user's turn.
        answer_pattern: A regular expression. Its last match in an output, or that match's first group, is the
            model's answer. By default the whole output is. Space around an answer does not count.
        limit: Use only this many rows.
    """
    plan, tokenizer = plan_for(model, plan), tokenizer or saved_tokenizer(model)
    pattern = compiled(answer_pattern)
    if not (questions := list(itertools.islice(read_questions(data), limit))):
        raise ValueError("There are no prompts. Pass data with the columns 'prompt' and 'answer'.")
    prompts = [encode_prompt(tokenizer, prompt, chat) for prompt, _ in questions]
    ends = end_tokens(model, tokenizer, chat)

    def run(name: str, **cache: Any) -> dict[str, Any]:
        outputs = []
        for start in tqdm(range(0, len(prompts), batch_size), desc=f"Answering with {name}", unit="batch"):
            outputs += _generate(
                model, prompts[start : start + batch_size], ends, max_new_tokens=max_new_tokens, **cache
            )
        texts = [tokenizer.decode([t for t in output if t not in ends], skip_special_tokens=True) for output in outputs]
        matches = [same_answer(extract(text, pattern), x) for text, (_, x) in zip(texts, questions, strict=True)]
        return {
            "exact_match": fmean(matches),
            "mean_length": fmean(map(len, outputs)),
            "at_limit": sum(output[-1] not in ends for output in outputs),
            "outputs": texts,
        }

    with evaluating(model):
        fp32 = run("FP32", cache_implementation="dynamic", cache_config=None)
        packed = run("the plan", cache_implementation="stepquant", cache_config={"plan": plan, "attention": attention})
    warnings = []
    if not fp32["exact_match"]:
        warnings.append("Even with an FP32 state no answer matches, so that figure says nothing about the plan.")
    if (growth := packed["mean_length"] / fp32["mean_length"]) > LONGER:
        warnings.append(f"Outputs are {growth - 1:.0%} longer with the plan, a sign of a damaged state. Try more bits.")
    if packed["at_limit"] or fp32["at_limit"]:
        warnings.append(
            f"{packed['at_limit']} of {len(prompts)} outputs hit the limit of {max_new_tokens} tokens with the plan, "
            f"and {fp32['at_limit']} with FP32. "
            + ("Try more bits." if packed["at_limit"] > fp32["at_limit"] else "Raise the limit to see them whole.")
        )
    return {"prompts": len(prompts), "fp32": fp32, "packed": packed, "warnings": warnings}
