"""One engine reads prompts and another decodes. NIXL itself moves the frames, over TCP on the loopback address."""

import contextlib
import logging
import multiprocessing
import os
import socket
from unittest import mock

import pytest

from ..models import other_plan
from .engines import DRAFTS, MTP, complete, counted, engine, mean_error, prompts, recurrent_layers, wipe


@contextlib.contextmanager
def nixl_engine(folder, role, plan, options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    transfer["kv_connector_extra_config"] = {"enforce_handshake_compat": False}  # as many launches have it
    with (
        mock.patch.dict(os.environ, VLLM_NIXL_SIDE_CHANNEL_PORT=str(port)),
        engine(folder, plan, kv_transfer_config=transfer, enable_prefix_caching=False, **options) as llm,
    ):
        yield llm


def _read_prompts(pipe, folder, plan, options):
    with nixl_engine(folder, "kv_producer", plan, options) as llm:
        while (job := pipe.recv()) is not None:
            token_ids, spoils = job
            results = complete(llm, token_ids, 1, [{"do_remote_decode": True}] * len(token_ids))
            for layer in recurrent_layers(llm) if spoils else ():
                layer.kv_cache[1][1:] = 0
            pipe.send([result.kv_transfer_params for result in results])


@contextlib.contextmanager
def producer(folder, plan=True, **options):
    """Gives a function that has prompts read in another process, and then decoded by the engine that it is passed."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(
        target=_read_prompts, args=(theirs, folder, plan, options)
    )
    process.start()
    theirs.close()

    def serve(llm, token_ids, spoils=False):
        ours.send((token_ids, spoils))
        return complete(llm, token_ids, 12, ours.recv())

    try:
        yield serve
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join(30)
        process.kill()


def assert_refused(serve, folder, plan, options, message, caplog):
    with nixl_engine(folder, "kv_consumer", plan, options) as llm:
        logging.getLogger("vllm").addHandler(caplog.handler)  # vLLM resets its handlers as it starts.
        (result,) = serve(llm, prompts([20]))
        logging.getLogger("vllm").removeHandler(caplog.handler)
    assert result.outputs[0].finish_reason == "error" and message in caplog.text


@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("qwen3_5", DRAFTS),
        pytest.param("qwen3_5", MTP, marks=pytest.mark.full),
        pytest.param("nemotron_h", DRAFTS, marks=pytest.mark.full),
        pytest.param("kimi_linear", None, marks=pytest.mark.full),
    ],
    ids=["lookup", "mtp", "nemotron", "kimi"],
)
def test_decoding_goes_on_from_another_servers_state_of_the_same_plan(
    models, allowed, family, drafts, tmp_path, caplog
):
    folder, limit, options = models[family], allowed(family), {"speculative_config": drafts}
    with producer(folder, **options) as serve:
        with nixl_engine(folder, "kv_consumer", True, options) as llm:
            wipe(llm)
            assert mean_error(serve(llm, prompts([40, 150, 9])), folder) < limit
            assert counted(llm, "prompt_tokens_cached") >= 190
            assert mean_error(serve(llm, prompts([40, 30]), spoils=True), folder) > 2 * limit
        if family == "qwen3_5" and drafts is DRAFTS:
            assert_refused(serve, folder, other_plan(folder, tmp_path), options, "and the other stepquant-v1", caplog)


@pytest.mark.full
@pytest.mark.parametrize(
    ("theirs", "options", "ours", "message"),
    [
        (True, {}, False, "with stepquant-v1-plan-"),
        (False, {}, True, "and the other a dense state"),
        (True, {"tensor_parallel_size": 2}, True, "-tp2. Give both the same plan, tensor parallelism"),
    ],
    ids=["to stock", "from stock", "from two processes"],
)
def test_servers_with_other_pages_refuse_each_other_by_name(models, theirs, options, ours, message, caplog):
    with producer(models["qwen3_5"], theirs, **options) as serve:
        assert_refused(serve, models["qwen3_5"], ours, {}, message, caplog)
