"""Batching and speed-ups. What a GPU does by default is done here on a CPU, and on a GPU if any."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from reelcache.extract.engine import device
from reelcache.extract.engine.fusion import FusedConvolution, fused_parts
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.engine.speedups import COMPILING, FUSING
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


def placed(network, on=CPU, fixed_shape=False, **settings):
    network = network if isinstance(network, nn.Module) else Function(network)
    runtime = Runtime("stage", torch.device(on), EngineSettings(**settings))
    return runtime.place(network, fixed_shape=fixed_shape)


def features(runner, inputs=INPUTS):
    return runner([inputs])[0]["features"]


@given(
    st.lists(st.tuples(st.integers(0, 7), st.sampled_from([1, 2**14]))),
    st.integers(1, 9),
    st.data(),
)
def test_every_stack_gets_its_own_rows_back(shapes, batch_size, data):
    stacks = [uniform(str(n), shape).astype(np.float32) for n, shape in enumerate(shapes)]
    rows = [
        st.lists(st.sampled_from(range(n)), min_size=1) if n else st.just([]) for n, _ in shapes
    ]
    picks = [sorted(data.draw(choice)) for choice in rows]
    runner = placed(lambda inputs: {"all": -inputs, "some": 2 * inputs}, batch_size=batch_size)
    on_host, on_device = (
        runner(stacks, keep=["all"]),
        runner.on_device(stacks, picks={"some": picks}),
    )
    for stack, picked, arrays, tensors in zip(stacks, picks, on_host, on_device, strict=True):
        if len(stack):
            assert list(arrays) == ["all"] and np.array_equal(arrays["all"], -stack)
            assert np.array_equal(tensors["some"], 2 * stack[picked])
        else:
            assert arrays == tensors == {}


def test_ones_own_network_may_write_into_its_input_and_get_any_view():
    inputs = INPUTS.copy()
    np.testing.assert_array_equal(features(placed(torch.Tensor.neg_), inputs), -INPUTS)
    np.testing.assert_array_equal(features(placed(torch.neg), inputs[:, ::-1]), -INPUTS[:, ::-1])


def test_a_network_that_loses_rows_is_refused():
    with pytest.raises(ValueError, match="gave 1 features for"):
        features(placed(lambda inputs: inputs[:1]))


def test_out_of_memory_halves_the_batch(gpu, capsys):
    def fits_two(inputs):
        if len(inputs) > 2 or inputs.shape[1] > 8:
            raise torch.OutOfMemoryError
        return inputs

    runner = placed(fits_two, gpu)
    np.testing.assert_array_equal(features(runner), INPUTS)
    assert runner.batch_size == 2 and "batches of 2" in capsys.readouterr().err
    with pytest.raises(torch.OutOfMemoryError):
        runner([np.zeros((2, 9), np.float32)])


def test_half_precision_stays_while_it_agrees_and_ends_when_it_overflows(gpu, capsys):
    layer = seeded(nn.Linear(8, 8))
    small, large = (layer(torch.tensor(inputs)) for inputs in (INPUTS, INPUTS * 1e6))
    runner = placed(layer, gpu)
    assert_close(features(runner), small, 5e-3)
    assert runner.fast.precision == "float16" and layer.weight.dtype == torch.float16
    assert not np.isfinite(features(runner, INPUTS * np.nan)).any()  # the item's own fault
    assert runner.fast.precision == "float16"
    assert_close(features(runner, INPUTS * 1e6), large, 1e-6)
    assert runner.fast.precision == "float32" and "float16 overflows" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_that_disagrees_is_never_used(precision, capsys):
    runner = placed(lambda inputs: (inputs + 2000) @ torch.eye(8) - 2000, precision=precision)
    assert_close(features(runner), INPUTS, 1e-3)
    assert runner.fast.precision == "float32" and "cosine similarity" in capsys.readouterr().err


@pytest.mark.parametrize(("width", "precision"), [(8, "float32"), (2**17, "bfloat16")])
def test_a_cpu_with_bfloat16_units_uses_them_for_much_work(monkeypatch, width, precision):
    monkeypatch.setattr(device, "CPU_HABITS", replace(device.CPU_HABITS, precision="bfloat16"))
    runner = placed(nn.Sequential(nn.Linear(8, width), nn.Linear(width, 64)))
    exact = features(runner)
    assert runner.fast.precision == "float32"
    assert_close(features(runner, np.tile(INPUTS, (12, 1)))[:5], exact, 5e-2)
    assert runner.fast.precision == precision


def test_a_later_speedup_that_fails_costs_one_trial_and_spares_the_proven():
    fast, passes = placed(nn.Linear(8, 8)).fast, []

    def run():
        passes.append(list(fast.speedups))
        return [{"features": torch.tensor([[1.0, "bfloat16" in fast.speedups]])}]

    fast.admit(["bfloat16"], run, proven=[FUSING])
    assert passes == [[], [FUSING, "bfloat16"]] and fast.speedups == [FUSING]


@pytest.mark.parametrize("widths", [[8, 4], [4, 8]], ids=["at once", "later"])
def test_half_precision_that_raises_is_dropped_but_not_for_an_items_fault(gpu, capsys, widths):
    def masks_as_deberta_does(inputs):
        scores = inputs @ torch.eye(inputs.shape[1], device=inputs.device)
        if inputs.shape[1] == 2:
            raise ValueError("too narrow")
        return scores.masked_fill(scores > 9, -1e38) if inputs.shape[1] == 8 else scores

    runner = placed(masks_as_deberta_does, gpu)
    for width in widths:
        with pytest.raises(ValueError, match="too narrow"):
            features(runner, INPUTS[:, :2])
        assert not capsys.readouterr().err
        assert_close(features(runner, INPUTS[:, :width]), INPUTS[:, :width])
        assert ("float16 fails" in capsys.readouterr().err) == (width == 8)
    assert runner.fast.precision == "float32"


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_long_job_is_really_compiled(gpu, capsys):
    network = seeded(nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    expected, runner = network(torch.tensor(INPUTS)), placed(network, gpu, compile_after=1e-9)
    for compiled in (False, True, True):
        assert_close(features(runner), expected, 5e-3)
        assert list(runner.fast.speedups) == ["float16"] + [COMPILING] * compiled
    assert "going on without" not in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["at once", "later", "wrong"])
def test_a_compiler_that_fails_is_dropped_alone(gpu, monkeypatch, capsys, fault):
    calls = []

    def compiled(inputs):
        calls.append(1)
        if fault == "at once" or (fault == "later" and len(calls) > 2):
            raise RuntimeError("no C compiler")
        return inputs if fault == "wrong" else -inputs

    monkeypatch.setattr(torch, "compile", lambda network: compiled)
    runner = placed(torch.neg, gpu, compile_after=0)
    for _ in range(4):
        np.testing.assert_array_equal(features(runner), -INPUTS)
    assert runner.fast.speedups == ["float16"]
    assert capsys.readouterr().err.count("stage: compiling") == 1


def test_by_default_only_networks_that_fusing_does_not_serve_are_compiled(gpu):
    dense, convolving = nn.Linear(8, 8), nn.Conv2d(8, 8, 1)
    waits = [placed(net, gpu, fixed_shape=True)._until_compiling for net in (dense, convolving)]
    assert waits == [120, np.inf] and placed(dense, gpu)._until_compiling == np.inf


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


def assert_fusing_keeps_the_outputs(network, tolerance, speedups, **options):
    plain, runner = seeded(network()), placed(seeded(network()), batch_size=1024, **options)
    for shape in [(2, 128, 9, 6), (3, 128, 1, 1)]:
        maps = uniform("maps", shape).astype(np.float32)
        assert_close(features(runner, maps), plain(torch.tensor(maps)), tolerance)
    assert runner.fast.speedups == speedups


@pytest.mark.parametrize("network", [Residual, Stacked, Branching])
def test_fusing_keeps_the_outputs(network):
    [fused] = fused_parts(network().eval(), "plain").values()
    assert sum(isinstance(module, FusedConvolution) for module in fused.modules()) == 4
    assert_fusing_keeps_the_outputs(network, 1e-4, [FUSING], precision="float32")
    assert_fusing_keeps_the_outputs(network, 3e-2, ["bfloat16", FUSING], precision="bfloat16")


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(128, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 2, 2)

    def forward(self, maps):
        maps = self.first(maps).relu()
        return (self.second(maps) + maps).relu()


@pytest.mark.parametrize("network", [Residual, Stacked, Shortcut])
def test_cudnns_fused_kernels_keep_the_outputs(gpu, network):
    assert_fusing_keeps_the_outputs(network, 5e-3, ["float16", FUSING], on=gpu)


def test_a_fused_kernel_that_fails_is_dropped(gpu, monkeypatch, capsys):
    monkeypatch.delattr(torch, "cudnn_convolution_add_relu")
    assert_fusing_keeps_the_outputs(Shortcut, 5e-3, ["float16"], on=gpu)
    assert "fusing convolutions fails (AttributeError" in capsys.readouterr().err


@pytest.mark.parametrize(("groups", "speedups"), [(1, ["float16", FUSING]), (3, [FUSING])])
def test_grouped_3d_convolutions_stay_in_contiguous_float32(gpu, groups, speedups):
    trunk = nn.Sequential(nn.Conv3d(3, 9, 3, groups=groups), nn.BatchNorm3d(9), nn.ReLU())
    network = ClipEncoder(Normalize((0.5,) * 3, (0.2,) * 3), seeded(trunk))
    clips = np.random.default_rng(0).integers(0, 256, (40, 4, 16, 16, 3), np.uint8)
    expected, runner = network(torch.tensor(clips))["features"], placed(network, gpu, batch_size=8)
    assert_close(features(runner, clips), expected, 1e-2)
    [fused] = runner.fast._fused.values()
    [layer] = (module for module in fused.modules() if isinstance(module, FusedConvolution))
    assert runner.fast.speedups == speedups
    assert (layer.layout == torch.contiguous_format) == (groups > 1)
