"""The GPU's policies, exercised on a CPU, and the rewriting of networks."""

import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from reelcache.extract.engine import streams, winograd
from reelcache.extract.engine.convolution import FusedConvolution
from reelcache.extract.engine.fusion import fuse
from reelcache.extract.engine.runtime import Runner, Runtime
from reelcache.extract.extractors.motion.tdn_network import _Block as TdnBlock
from reelcache.extract.extractors.pixels import ClipEncoder, Normalize
from tests.extract.seeded import assert_close, seeded, uniform

CPU = torch.device("cpu")
INPUTS = uniform("inputs", (5, 8)).astype(np.float32)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


@pytest.fixture(autouse=True)
def _one_stream(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(streams, "_MOST_STREAMS", 1)


def test_on_a_cpu_batches_run_side_by_side_with_a_thread_each(monkeypatch):
    monkeypatch.setattr(streams, "_MOST_STREAMS", 8)
    before, both, seen = torch.get_num_threads(), Barrier(2, timeout=60), []

    def meet(inputs):
        both.wait()
        seen.append((len(inputs), torch.get_num_threads()))
        return -inputs

    torch.set_num_threads(2)
    try:
        [outputs] = Runner("stage", Function(meet), CPU, 8)([INPUTS])
        with ThreadPoolExecutor() as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(outputs["features"], -INPUTS)
    assert sorted(seen) == [(2, 1), (3, 1)]


def test_stacks_of_different_shapes_come_back_in_order():
    stacks = [INPUTS[:2], INPUTS[:1, :3], INPUTS[:0], INPUTS[2:]]
    first, narrow, empty, last = Runner("stage", Function(torch.neg), CPU, 4)(stacks)
    assert empty == {}
    for outputs, stack in [(first, stacks[0]), (narrow, stacks[1]), (last, stacks[3])]:
        np.testing.assert_array_equal(outputs["features"], -stack)


def test_out_of_memory_halves_the_batch(capsys):
    def fits_two(inputs):
        if len(inputs) > 2 or inputs.shape[1] > 8:
            raise torch.OutOfMemoryError
        return inputs

    runner = Runner("stage", Function(fits_two), CPU, 64)
    np.testing.assert_array_equal(runner([INPUTS])[0]["features"], INPUTS)
    assert runner.batch_size == 2 and "batches of 2" in capsys.readouterr().err
    with pytest.raises(torch.OutOfMemoryError):
        runner([np.zeros((2, 9), np.float32)])


def test_half_precision_stays_while_it_agrees_and_ends_when_it_overflows(capsys):
    layer = seeded(nn.Linear(8, 8))
    runner = Runner("stage", layer, CPU, 2, half=True)
    found = runner([INPUTS])[0]["features"]
    assert runner.half and found.dtype == np.float32
    assert_close(found, layer(torch.tensor(INPUTS)), 5e-3)
    assert_close(runner([INPUTS * 1e6])[0]["features"], layer(torch.tensor(INPUTS * 1e6)), 1e-6)
    assert not runner.half and "overflows; using float32" in capsys.readouterr().err


def test_half_precision_that_disagrees_on_the_first_batch_is_never_used(capsys):
    cancelling = Function(lambda inputs: (inputs + 2000) @ torch.eye(8) - 2000)
    runner = Runner("stage", cancelling, CPU, 2, half=True)
    assert_close(runner([INPUTS])[0]["features"], INPUTS, 1e-3)
    assert not runner.half and "cosine similarity" in capsys.readouterr().err


def test_a_long_job_compiles_and_survives_a_compiler_that_fails(monkeypatch, capsys):
    calls = []

    def compiled(inputs):
        calls.append(len(inputs))
        if len(calls) > 1:
            raise RuntimeError("no C compiler")
        return -inputs

    monkeypatch.setattr(torch, "compile", lambda network: compiled)
    runner = Runner("stage", Function(torch.neg), CPU, 8, compile_after=0)
    for _ in range(4):
        np.testing.assert_array_equal(runner([INPUTS])[0]["features"], -INPUTS)
    assert calls == [5, 5] and "cannot compile" in capsys.readouterr().err


class Residual(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.wide, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.narrow, self.shared = (
            nn.Conv2d(width, width, 1),
            nn.Conv2d(width, width, 1, bias=False),
        )
        self.relu = nn.ReLU(inplace=True)

    def forward(self, maps):
        maps = self.relu(self.norm(self.wide(maps)) + maps)
        mean = maps.mean((2, 3), keepdim=True)
        maps = self.narrow(maps) + mean  # a sum that broadcasts
        read_twice = self.shared(maps)
        overwritten = self.relu(maps)  # after `shared` read it
        return self.norm(read_twice) * read_twice + self.shared(overwritten)


class Stacked(nn.Module):
    """Only the last sum may overwrite its summand."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Conv2d(128, 128, 1) for _ in range(4))

    def forward(self, maps):
        first = self.a(maps) + maps
        second = self.b(maps) + first
        return first * maps + (self.d(self.c(second)) + second)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Residual()

    def forward(self, maps):
        return self.inner(maps) if maps.shape[0] > 1 else maps


@pytest.mark.parametrize("network", [Residual, Stacked, Branching])
def test_fusing_keeps_the_outputs(network):
    plain = seeded(network())
    fused = fuse(copy.deepcopy(plain), CPU)
    assert sum(isinstance(module, FusedConvolution) for module in fused.modules()) == 4
    for shape in [(2, 128, 9, 6), (3, 128, 1, 1)]:
        maps = torch.tensor(uniform("maps", shape)).float()
        assert_close(fused(maps), plain(maps), 1e-4)


@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.sampled_from([1, 64, 2**16]))
def test_winograd_equals_a_direct_convolution(batch, height, width, values_at_once):
    layer = seeded(nn.Conv2d(4, 6, 3, padding=1))
    maps = torch.tensor(uniform("maps", (batch, 4, height, width))).float()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_VALUES_AT_ONCE", values_at_once)
        patch.setattr(winograd, "_FEWEST_TILES", 1)
        found = winograd.convolve(maps, winograd.transform_weight(layer.weight), layer.bias)
    assert_close(found, layer(maps), 2e-5)


def clip_encoder():
    trunk = nn.Sequential(nn.Conv3d(3, 8, 3), nn.BatchNorm3d(8), nn.ReLU())
    return ClipEncoder(Normalize((0.5,) * 3, (0.2,) * 3), seeded(trunk))


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (Residual, (2, 128, 8, 8)),
        (clip_encoder, (2, 4, 8, 8, 3)),
        (lambda: TdnBlock(32, 16, 2, segments=8), (8, 32, 8, 8)),
    ],
)
def test_no_tensor_is_left_behind_on_the_host(network, shape):
    gpu = torch.device("cuda", 0)
    fused = fuse(network().eval().requires_grad_(False), gpu)
    with FakeTensorMode():
        state = dict(fused.named_parameters()) | dict(fused.named_buffers())
        moved = {name: torch.empty(tensor.shape, device=gpu) for name, tensor in state.items()}
        outputs = torch.func.functional_call(fused, moved, torch.empty(shape, device=gpu))
    assert (outputs["maps"] if isinstance(outputs, dict) else outputs).device == gpu


@pytest.mark.cuda
def test_half_precision_overlapped_copies_and_compiling_on_a_gpu():
    clips = np.random.default_rng(0).integers(0, 256, (40, 4, 16, 16, 3), np.uint8)
    expected = Runtime("stage", CPU).place(clip_encoder())([clips])[0]["features"]
    runner = Runtime("stage", torch.device("cuda"), batch_size=8).place(clip_encoder())
    runner._compile_after = 0
    for _ in range(2):
        assert_close(runner([clips])[0]["features"], expected, 1e-2)
    assert runner.half and runner._compiled
