"""What a frame's markers must survive, in PyTorch and in Triton."""

import pytest
import torch

from hf_stepquant_kernels import Requests
from hf_stepquant_vllm import frame_kernels, on_cpu
from hf_stepquant_vllm.batch import Group
from hf_stepquant_vllm.frame import PADDING, Frame


@pytest.mark.parametrize("around", [on_cpu, frame_kernels])
def test_a_copy_that_drops_rows_stands_for_that_many_more_tokens(around):
    frame, slots = Frame(page_nbytes=300_000, record_nbytes=9600, drafts=3), torch.tensor([4, PADDING, 1, 2, 3])
    frames = torch.randint(256, (5, *frame.shape), dtype=torch.uint8)
    before, starts = frames.clone(), torch.tensor([0, 4, 4, 8, 10, 14])
    records = torch.randint(256, (14, frame.record_nbytes), dtype=torch.uint8)
    around.keep(frames, frame, Group(slice(14), Requests(slots, starts)), records)
    for slot, shift in ((4, 3), (2, 1)):  # As vLLM copies a convolution state.
        frames[slot, :-shift] = frames[slot, shift:].clone()

    fresh, accepted = torch.tensor([False, False, False, False, True]), torch.tensor([1, 1, 3, 1, 1])
    counts = around.settle(frames, frame, Group(slice(5), Requests(slots, None, fresh), accepted))
    assert counts.tolist() == [4, 0, 3, 2, 0]
    assert torch.equal(frame.pages(frames), frame.pages(before))
    assert torch.equal(frame.records(frames)[4], records[:4])
    assert torch.equal(frame.records(frames)[2, :2], records[8:10])
    assert torch.equal(frames[PADDING], before[PADDING])

    around.keep(frames, frame, group := Group(slice(5), Requests(slots)), None)
    assert not around.settle(frames, frame, group).any()


def test_the_convolution_takes_either_of_vllms_layouts_and_leaves_padding_alone():
    inputs, weight, before = torch.randn(6, 40), torch.randn(40, 4), torch.randn(4, 3, 40)
    group = Group(slice(6), Requests(torch.tensor([3, PADDING, 1]), torch.tensor([0, 1, 2, 6])))
    by_token, by_channel = before.clone(), before.mT.contiguous().mT
    assert torch.equal(*(on_cpu.convolve(inputs, weight, states, group, None) for states in (by_token, by_channel)))
    assert torch.equal(by_token, by_channel) and torch.equal(by_token[1], inputs[3:])
    assert torch.equal(by_token[PADDING], before[PADDING])
