"""The reference against transformers' recurrence, and its fits against a plain transcription of each method."""

import numpy as np
import pytest
import torch

import hf_stepquant_kernels as kernels
from hf_stepquant.seam import stock_step
from hf_stepquant.shape import StateShape
from hf_stepquant_kernels import PIVOT, Geometry
from hf_stepquant_kernels.selftest import make_layout, make_state, make_token

from ..helpers import FAMILY

GEOMETRIES = [Geometry("gdn", 6, 2, 24, 80), Geometry("kda", 2, 2, 24, 80), Geometry("gdn", 2, 1, 16, 64)]


@pytest.mark.parametrize("method", kernels.METHODS)
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_step_equals_the_recurrence_of_transformers_on_the_unpacked_state(geometry, method):
    layout = make_layout(geometry, method)
    pages = kernels.pack(make_state(geometry) / 30, layout, "reference")  # Small enough that no head is quiet.
    scratch = kernels.new_scratch(pages, layout)
    for position in range(1, 8):
        token = make_token(geometry)
        before = kernels.unpack(pages, layout, "reference")
        expected = stock_step(StateShape(FAMILY[geometry.gate], (0,), geometry))(after := before.clone(), token)
        codes = pages[:, layout.spec.head_offset :].clone()
        torch.testing.assert_close(kernels.step(pages, scratch, token, layout, "reference"), expected)
        assert torch.equal(pages[:, layout.spec.head_offset :], codes)

        kernels.flush(pages, scratch, layout, "reference")
        stored = kernels.unpack(pages, layout, "reference")
        if position % layout.spec.window:
            # Only the update is rounded, and int8 puts it off by about 0.7%.
            update = after - before * token.log_decay.exp().view(*after.shape[:2], -1, 1)
            assert (stored - after).norm() < 0.015 * update.norm()
        else:  # A few codes may differ by a level.
            assert (stored - kernels.round_trip(after, layout)).norm() < 0.05 * (stored - after).norm()


def half(x):
    return np.clip(x, 2.0**-24, 65504).astype(np.float16).astype(np.float64)


def published_fit(x, bits, w, gate):
    """One head, with explicit lists of levels."""
    result = x.astype(np.float16).astype(np.float64)
    rows = bits != PIVOT
    if not rows.any():
        return result
    x, bits, w = x[rows], bits[rows], w[rows, None]
    levels = [np.arange(1 - 2 ** (b - 1), 2 ** (b - 1)) * (2 ** (8 - b) if gate == "kda" else 1) for b in bits]
    group = x.shape[1]
    if gate == "gdn" and bits[0] == 2:
        levels, group = [np.array([-3, -1, 1, 3])] * len(x), 32
    r = np.empty_like(x)
    for start in range(0, x.shape[1], group):
        r[:, start : start + group] = half(np.sqrt(np.abs(x[:, start : start + group]).mean(1, keepdims=True) / w))

    def nearest(c):
        return np.stack([z[np.abs(row[:, None] - z).argmin(1)] for row, z in zip(x / (r * c), levels, strict=True)])

    c = half((np.abs(x) / (r * np.array([z.max() for z in levels])[:, None])).max(0))
    basis = r * nearest(c)
    c = half((w**2 * basis * x).sum(0) / (w**2 * basis**2).sum(0))
    result[rows] = r * c * nearest(c)
    return result


def projection_fit(x, bits, *_):
    rotation = np.eye(x.shape[1])
    if x.shape[1] % 32 == 0:
        signs = np.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
        rotation = np.kron(np.eye(x.shape[1] // 32), signs / np.sqrt(32))
    x = x @ rotation
    c = half((np.abs(x) / np.abs(x).mean(1, keepdims=True)).mean(0) * np.sqrt(np.abs(x).mean() / 32))
    result = []
    for row, b in zip(x, bits, strict=True):
        levels = np.arange(2**b) - (2**b - 1) / 2
        scale = {2: 0.55, 4: 0.85, 6: 1, 8: 1}[b] * np.abs(row / c).max() / levels.max()
        basis = c * levels[np.abs((row / c / scale)[:, None] - levels).argmin(1)]
        result.append(half(row @ basis / (basis @ basis)) * basis)
    return np.stack(result) @ rotation


@pytest.mark.parametrize(("method", "oracle"), [("paper", published_fit), ("readout", projection_fit)])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_fit_follows_the_method(geometry, method, oracle):
    layout, state = make_layout(geometry, method), make_state(geometry, batch=1)
    actual = kernels.unpack(kernels.pack(state, layout, "reference"), layout, "reference")[0].numpy()
    heads = zip(state[0].double().numpy(), layout.bits.numpy(), layout.impact.double().numpy(), strict=True)
    expected = np.stack([oracle(*head, geometry.gate) for head in heads])
    # FP32 and FP64 may put a scale on neighbouring FP16 values, which moves its row or column.
    assert np.isclose(actual, expected, rtol=1e-5, atol=1e-6).mean() > 0.995


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_a_projected_row_is_never_longer_than_the_true_one(geometry):
    state = make_state(geometry)
    stored = kernels.round_trip(state, make_layout(geometry, "readout"))
    assert (stored.norm(dim=-1) <= state.norm(dim=-1) * (1 + 2**-10)).all()  # One FP16 step.
