"""Compiling the CPU kernels once a machine, and running them on torch's number of threads."""

import contextlib
import functools
import hashlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event

from ..layout import Spec
from .head import WORK_FLOATS
from .job import TENSOR_FIELDS, Job
from .worker import run_share

logger = logging.getLogger("hf_stepquant")

# One launch at a time: each takes every thread anyway, they share `_memory`, and Numba's `workqueue` threading layer
# aborts the process if two threads enter it.
_lock = threading.Lock()


class _Announcer(event.Listener):
    announced = False

    def on_start(self, _: event.Event) -> None:
        if not self.announced:
            logger.warning("Compiling the CPU kernels. This happens once on a machine, and takes under a minute.")
            self.announced = True

    def on_end(self, _: event.Event) -> None:
        pass


@functools.cache
def _kernel() -> Any:
    # Numba's disk cache notices edits to this file alone. A closure's values are in its key, so one covers the rest.
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in [*sorted(here.glob("*.py")), here.parent / "layout.py"])
    digest = hashlib.sha256(sources).hexdigest()

    def kernel(numbers: Any, fields: Any, tensors: Any, memory: int, threads: int) -> int:
        for thread in numba.prange(threads):
            run_share(numbers, fields, tensors, memory, np.int64(thread), threads)
        return len(digest)

    tuples = (numba.types.UniTuple(numba.int64, size) for size in (len(Spec._fields), len(Job._fields), TENSOR_FIELDS))
    signature = numba.int64(*tuples, numba.int64, numba.int64)
    with event.install_listener("numba:compile", _Announcer()):
        return numba.njit(signature, parallel=True, nogil=True, cache=True, error_model="numpy")(kernel)


@functools.cache
def _start_pool() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # Starting Numba's pool resets the OpenMP thread count, which torch shares.


@contextlib.contextmanager
def torch_threads() -> Iterator[int]:
    """Have Numba's pool alone, with as many threads as torch uses."""
    with _lock:
        _start_pool()
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        yield threads


@functools.cache
def _memory() -> torch.Tensor:
    return torch.zeros(numba.config.NUMBA_NUM_THREADS, WORK_FLOATS, dtype=torch.float32, device="cpu")


def launch(spec: Spec, job: Job, tensors: tuple[int, ...]) -> None:
    with torch_threads() as threads:
        _kernel()(tuple(spec), tuple(job), tensors, _memory().data_ptr(), threads)
