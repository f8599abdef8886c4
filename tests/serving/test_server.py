import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoTokenizer

from ..helpers import ROOT
from .engines import prompts, reference

COMMAND = Path(sys.executable).with_name("hf-stepquant")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def server(tmp_path, unused_port):
    """The manual's example, as it is written but for the port."""
    example = re.search(r"```bash\n(python scripts/export.*?)```", (ROOT / "docs/vllm.md").read_text("utf-8"), re.S)[1]
    *steps, serve = example.replace("\\\n", "").splitlines()
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    environment = {
        **os.environ,
        "PATH": f"{COMMAND.parent}:{os.environ['PATH']}",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    }
    for step in steps:
        subprocess.run(shlex.split(step), cwd=tmp_path, env=environment, check=True)
    more = ["--port", str(unused_port), "--additional-config", json.dumps({"gdn_prefill_backend": "triton"})]
    with (log := tmp_path / "log").open("w") as file:
        options = {"cwd": tmp_path, "env": environment, "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen([*shlex.split(serve), *more], **options)
    try:
        wait_until(lambda: process.poll() is not None or "startup complete" in log.read_text(), 600)
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{unused_port}", log
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_openai_client_completes_streams_and_cancels(server):
    url, log = server
    assert "STEPQuant packs the recurrent state" in log.read_text()
    assert "'gdn_prefill_backend': 'triton'" in log.read_text()
    client, (prompt,) = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0), prompts([100])
    request = {"model": "demo", "prompt": prompt, "temperature": 0}
    extra = {"ignore_eos": True, "return_token_ids": True}

    def metric(name):
        with urllib.request.urlopen(f"{url}/metrics") as page:
            return float(re.search(rf"^vllm:{name}\S* (\S+)", page.read().decode(), re.M)[1])

    with client.completions.create(**request, max_tokens=1900, stream=True, extra_body=extra) as cancelled:
        next(iter(cancelled))
    wait_until(lambda: metric("num_requests_running") == 0, 60)
    assert metric("generation_tokens_total") < 1900

    (whole,) = client.completions.create(**request, max_tokens=64, logprobs=0, extra_body=extra).choices
    pieces = client.completions.create(**request, max_tokens=64, stream=True, extra_body=extra)
    assert "".join(piece.choices[0].text for piece in pieces) == whole.text
    assert whole.text == AutoTokenizer.from_pretrained(log.parent / "demo").decode(
        whole.token_ids, skip_special_tokens=True
    )
    # Twice the stock engine's mean error, since these are only 64 tokens.
    assert (torch.tensor(whole.logprobs.token_logprobs) - reference(prompt, whole.token_ids)).abs().mean() < 0.015


def test_serve_refuses_to_start_without_its_plugin(models):
    environment = {**os.environ, "VLLM_PLUGINS": "another"}
    result = subprocess.run([COMMAND, "serve", models["qwen3_5"]], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Error: VLLM_PLUGINS leaves out stepquant" in result.stderr
