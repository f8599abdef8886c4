"""The dense step in Triton. Columns are independent, so a program takes 32 of a head's."""

import triton
import triton.language as tl
from torch import Tensor

from hf_stepquant_kernels.calls import Token
from hf_stepquant_kernels.rules import TRAITS
from hf_stepquant_kernels.triton.reading.read import NORM_EPS
from hf_stepquant_kernels.triton.tiles import load_floats

_COLUMNS = 32


@triton.jit
def _kernel(
    p_state: tl.tensor,
    p_query: tl.tensor,
    p_key: tl.tensor,
    p_value: tl.tensor,
    p_log_decay: tl.tensor,
    p_beta: tl.tensor,
    p_output: tl.tensor,
    SHARERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROW_GATE: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    H: tl.constexpr,
    TOKENS: tl.constexpr,
    ERASES: tl.constexpr,
    SCALES_QUERY: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    i_item = (tl.program_id(0) // (BLOCKS * H)).to(tl.int64) * (TOKENS * H) + tl.program_id(0) // BLOCKS % H
    i_row, i_column = tl.arange(0, BK), tl.program_id(0) % BLOCKS * BV + tl.arange(0, BV)
    m_row, m_column = i_row < K, i_column < V
    i_value, m_state = i_row[:, None] * V + i_column[None, :], m_row[:, None] & m_column[None, :]
    b_state = load_floats(p_state + i_item * K * V + i_value, m_state)
    for _ in tl.static_range(TOKENS):
        b_query = load_floats(p_query + i_item // SHARERS * K + i_row, m_row)
        b_key = load_floats(p_key + i_item // SHARERS * K + i_row, m_row)
        b_query *= tl.rsqrt((tl.sum(b_query * b_query) + NORM_EPS) * (K if SCALES_QUERY else 1))
        b_key *= tl.rsqrt(tl.sum(b_key * b_key) + NORM_EPS)
        b_state *= tl.exp(load_floats(p_log_decay + i_item * (K if ROW_GATE else 1) + i_row * ROW_GATE, m_row))[:, None]
        b_surprise = load_floats(p_value + i_item * V + i_column, m_column)
        if ERASES:
            b_surprise -= tl.sum(b_state * b_key[:, None], 0)
        b_state += b_key[:, None] * (tl.load(p_beta + i_item).to(tl.float32) * b_surprise)[None, :]
        tl.store(p_state + i_item * K * V + i_value, b_state, mask=m_state)
        tl.store(p_output + i_item * V + i_column, tl.sum(b_state * b_query[:, None], 0), mask=m_column)
        i_item += H


def run(state: Tensor, token: Token, output: Tensor, rule: str, tokens: int = 1) -> None:
    """With several tokens a request, each has a state of its own, as drafts do in an engine. The first is read."""
    batch, heads, key_dim, value_dim = state.shape
    sizes = heads // token.key.shape[1], key_dim, value_dim, int(token.log_decay.ndim == 3)
    _kernel[(batch // tokens * heads * triton.cdiv(value_dim, _COLUMNS),)](
        state,
        *token,
        output,
        *sizes,
        triton.next_power_of_2(key_dim),
        _COLUMNS,
        heads,
        tokens,
        TRAITS[rule].erases,
        TRAITS[rule].scales_query,
        enable_fp_fusion=True,
    )
