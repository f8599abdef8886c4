"""The dense step in Numba: a head is read from memory once, and updated while it is in the cache."""

import numba
import numpy as np
from torch import Tensor

from ..cpu.driver import torch_threads
from ..cpu.simd import LANES, floats_at, load, prefetch, splat, store
from ..layout import NORM_EPS, Token


@numba.njit(parallel=True, nogil=True, cache=True, fastmath=True, error_model="numpy")
def _kernel(
    states: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    log_decays: np.ndarray,
    betas: np.ndarray,
    outputs: np.ndarray,
) -> None:
    batch, heads, key_dim, value_dim = states.shape
    for item in numba.prange(batch * heads):
        request, head = divmod(np.int64(item), heads)
        query, key = queries[request, head * keys.shape[1] // heads], keys[request, head * keys.shape[1] // heads]
        query_norm = key_norm = np.float32(NORM_EPS)
        for i in range(key_dim):
            query_norm += query[i] * query[i]
            key_norm += key[i] * key[i]
        query_factor, key_factor = (query_norm * key_dim) ** -0.5, key_norm**-0.5
        log_decay, decay = log_decays[request, head], np.empty(key_dim, np.float32)
        for i in range(key_dim):
            decay[i] = np.exp(log_decay[i]) if i < len(log_decay) else decay[0]

        address = np.int64(states[request, head].ctypes.data)
        state, value = floats_at(address), floats_at(values[request, head].ctypes.data)
        for column in range(0, value_dim, LANES):
            read, output = splat(0), splat(0)
            for i in range(key_dim):
                read += decay[i] * key[i] * load(state, i * value_dim + column)
            update = (load(value, column) - read * key_factor) * (betas[request, head] * key_factor)
            for i in range(key_dim):
                ahead = address + 4 * (key_dim * (value_dim + column) + i * LANES)  # the next head, in order
                prefetch(ahead)
                prefetch(ahead + 64)
                row = decay[i] * load(state, i * value_dim + column) + key[i] * update
                store(state, i * value_dim + column, row)
                output += query[i] * row
            store(floats_at(outputs[request, head].ctypes.data), column, output * query_factor)


def run(state: Tensor, token: Token, output: Tensor) -> None:
    if state.shape[-1] % LANES:
        raise ValueError(f"The CPU's dense baseline needs a value dim that is a multiple of {LANES}.")
    with torch_threads():
        _kernel(state.numpy(), *(x.float().numpy() for x in token), output.numpy())
