import contextlib
import os
import re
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

from .engines import SETTINGS, environment, free_port, prompts, reference


@pytest.fixture
def server(models, tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = [Path(sys.executable).with_name("hf-stepquant"), "serve", models / "qwen3_5", "--engine", "sglang"]
    command += ["--plan", models / "qwen3_5" / "narrow", "--skip-server-warmup", "--enable-metrics"]
    for name, value in {**SETTINGS, "host": "127.0.0.1", "port": port, "nccl_port": free_port()}.items():
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    with log.open("w") as file:
        options = {"env": {**os.environ, **environment(tmp_path)}, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        deadline = time.monotonic() + 600
        while "ready to roll" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", log
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_openai_client_completes_and_streams(server, models):
    url, log = server
    assert re.search(r"STEPQuant packs the recurrent state at 6\.00 bits.* The plan was never checked", log.read_text())
    with urllib.request.urlopen(f"{url}/metrics") as page:
        assert re.search(rb'_state_bytes{backend="cpu",bits="\d+\.\d\d",plan="\w{64}"} 147', page.read())
    client, (prompt,) = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0), prompts(40)
    request = {"model": "default", "prompt": prompt, "temperature": 0, "max_tokens": 16}
    (whole,) = client.completions.create(**request, logprobs=1).choices
    assert "".join(piece.choices[0].text for piece in client.completions.create(**request, stream=True)) == whole.text
    tokenizer = AutoTokenizer.from_pretrained(models / "qwen3_5")
    generated = [tokenizer(token, add_special_tokens=False).input_ids[0] for token in whole.logprobs.tokens]
    # 6 bits cost this model about 0.005.
    assert (torch.tensor(whole.logprobs.token_logprobs) - reference(prompt, generated)).abs().mean() < 0.02
