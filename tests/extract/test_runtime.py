"""Batching, speed-ups and memory."""

import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from reelcache.extract.engine import device, products
from reelcache.extract.engine.fusion import FusedConvolution, fused_parts
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.engine.products import Activation, FusedLinear
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.engine.speedups import CAREFUL, COMPILING, FUSING, TF32
from reelcache.extract.extractor import Extractor
from reelcache.extract.extractors.pixels import ClipEncoder, Normalize
from reelcache.extract.stages import resolve_stages
from reelcache.features.annotations import Text
from reelcache.features.common.processor import has_bfloat16_units
from reelcache.features.common.rows import Failure
from tests.extract import models
from tests.extract.seeded import assert_close, results_of, seeded, uniform

CPU = torch.device("cpu")
INPUTS = uniform("inputs", (5, 8)).astype(np.float32)
# Without them, oneDNN may have no bfloat16 kernels at all.
needs_bfloat16 = pytest.mark.skipif(not has_bfloat16_units(), reason="needs bfloat16 units")
in_both_precisions = pytest.mark.parametrize(
    ("precision", "tolerance", "speedups"),
    [
        ("float32", 1e-4, [FUSING]),
        pytest.param("bfloat16", 3e-2, ["bfloat16", FUSING], marks=needs_bfloat16),
    ],
)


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


class Given(Extractor):
    """Runs the network that `stage_of` was given, on the array that each item stands for."""

    reads = "text"

    def load(self, weights, runtime):
        return runtime.place(_given["network"])

    def extract(self, model, samples):
        outputs = model.on_device([_given[sample.text.id] for sample in samples])
        return [{"scores": each["features"]} for each in outputs]  # which are stored in float32


_given = {}


@contextmanager
def stage_of(network, on, **settings):
    """A function from arrays to their results, with the stage's `provenance`."""
    _given["network"] = network if isinstance(network, nn.Module) else Function(network)

    def compute(*arrays):
        _given.update({str(n): array for n, array in enumerate(arrays)})
        found = results_of(engine, [Text(str(n), "") for n in range(len(arrays))])
        return [row if isinstance(row, Failure) else row["scores"] for row in found.values()]

    stages = resolve_stages({"stage": {"extractor": f"{__name__}:Given"}})
    with Engine(stages, on, **settings) as engine:
        compute.provenance = lambda: engine.provenance("stage")
        yield compute
    _given.clear()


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
    picks = [data.draw(choice) for choice in rows]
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


def test_picked_rows_do_not_keep_the_others_in_memory(gpu):
    runner = placed(lambda inputs: inputs.repeat(1, 2**13), gpu, precision="float32")
    before = torch.cuda.memory_allocated()
    [outputs] = runner.on_device([INPUTS], picks={"features": [[2, 0]]})
    assert torch.cuda.memory_allocated() - before < 2 * outputs["features"].nbytes


def test_a_network_that_loses_rows_is_refused():
    with pytest.raises(ValueError, match="gave 1 features for"):
        features(placed(lambda inputs: inputs[:1]))


@pytest.fixture
def four_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    return Runtime("stage", CPU, EngineSettings(precision="float32"), own_code=False)


def test_each_core_takes_a_batch_and_the_rows_keep_their_order(four_threads):
    together, threads = threading.Barrier(4, timeout=30), []

    def network(inputs):
        together.wait()
        threads.append(torch.get_num_threads())
        return -inputs

    stacks = [INPUTS, INPUTS[:, :3], INPUTS + 1]
    for stack, outputs in zip(stacks, four_threads.place(Function(network))(stacks), strict=True):
        np.testing.assert_array_equal(outputs["features"], -stack)
    assert threads == [1] * 8 and torch.get_num_threads() == 4


def test_a_network_that_keeps_something_of_a_pass_runs_one_at_a_time(four_threads):
    together = threading.Barrier(4, timeout=30)

    class Keeping(nn.Module):
        def forward(self, inputs):
            self.kept = inputs
            if threading.current_thread() is not threading.main_thread():
                together.wait()
            return -self.kept

    np.testing.assert_array_equal(features(four_threads.place(Keeping())), -INPUTS)


class Hungry(nn.Module):
    """Takes 1 MiB for each row of a pass, times the row's width over 8. It notes the passes."""

    def __init__(self):
        super().__init__()
        self.passes = []

    def forward(self, inputs):
        inputs.new_empty(inputs.numel() * 2**15)
        self.passes.append(len(inputs))
        return -inputs


def leave_free(simulated, mebibytes):
    simulated.machine.memory = torch.cuda.memory_allocated() + int(mebibytes * 2**20)


def test_batches_shrink_while_memory_is_short_and_then_recover(simulated, capsys):
    network, items = Hungry(), [INPUTS[:4] + n for n in range(4)]
    with stage_of(network, "cuda", batch_size=16) as compute:
        leave_free(simulated, 2.5)
        for _ in range(7):
            np.testing.assert_array_equal(compute(*items), np.negative(items))
        assert set(network.passes) == {2}
        assert capsys.readouterr().err.count("batches of 2") == 1
        leave_free(simulated, 100)
        for _ in range(5):
            compute(*items)
        assert network.passes[-1] == 16 and compute.provenance()["precision"] == "float16"


def test_an_item_that_never_fits_fails_alone_and_leaves_the_batch_size(simulated):
    network = Hungry()
    with stage_of(network, "cuda", batch_size=16) as compute:
        leave_free(simulated, 20)
        [failure] = compute(np.zeros((1, 800), np.float32))
        assert "OutOfMemoryError" in failure.reason
        compute(*[INPUTS[:4]] * 4)
        assert network.passes[-1] == 16
        first, failure, last = compute(INPUTS, np.zeros((1, 800), np.float32), INPUTS)
        assert isinstance(failure, Failure) and np.array_equal([first, last], [-INPUTS] * 2)


def test_outputs_that_pile_up_are_freed_and_the_passes_stay_large(simulated):
    passes = []

    def widens(inputs):  # to 64 KiB a row
        passes.append(len(inputs))
        return inputs.repeat(1, 2**11)

    with stage_of(widens, "cuda", batch_size=64) as compute:
        compute(INPUTS)
        leave_free(simulated, 24)
        held = torch.cuda.memory_allocated()
        for _ in range(2):
            rows = compute(*[INPUTS[:4] + n for n in range(64)])  # 16 MiB, and its copies
            assert [row[0, 0] for row in rows] == [INPUTS[0, 0] + n for n in range(64)]
        assert 16 <= passes[-1] < 64
        assert torch.cuda.memory_allocated() - held < 2**10


def test_half_precision_stays_while_it_agrees_and_ends_when_it_overflows(gpu, capsys):
    layer = seeded(nn.Linear(8, 8))
    small, large = (layer(torch.tensor(inputs)) for inputs in (INPUTS, INPUTS * 1e6))
    with stage_of(layer, gpu) as compute:
        assert_close(*compute(INPUTS), small, 5e-3)
        assert compute.provenance()["precision"] == "float16"
        good, bad = compute(INPUTS, INPUTS * np.nan)  # the item's own fault
        assert_close(good, small, 5e-3)
        assert "not finite" in bad.reason and compute.provenance()["precision"] == "float16"
        assert_close(compute(INPUTS, INPUTS * 1e6)[1], large, 1e-6)
        assert compute.provenance()["precision"] == "float32"
    assert "float16 overflows" in capsys.readouterr().err


def cancelling():
    """Its output is the difference of two channels, which TF32 and halves round to nothing."""
    layer = nn.Conv2d(2, 1, 1, bias=False)
    layer.weight.data = torch.tensor([1.0, -1.0]).view(1, 2, 1, 1)
    signal = uniform("signal", (4, 1, 3, 3))
    return layer, np.hstack([4096 + signal, np.full_like(signal, 4096)]).astype(np.float32), signal


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_the_reference_is_float32_and_not_tf32(gpu, precision, capsys):
    layer, inputs, signal = cancelling()
    assert_close(features(placed(layer, gpu, precision=precision), inputs), signal, 1e-3)
    assert ("cosine similarity" in capsys.readouterr().err) == (precision == "auto")
    assert torch.backends.cudnn.allow_tf32  # as the rest of the program had it


def test_a_program_that_chose_tf32_for_itself_keeps_that_choice(gpu, request):
    matmul, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    features(placed(lambda x: seen.append(matmul.fp32_precision) or x, gpu, precision="float32"))
    assert seen == ["ieee"] and matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_that_disagrees_is_never_used(precision, capsys):
    runner = placed(lambda inputs: (inputs + 2000) @ torch.eye(8) - 2000, precision=precision)
    assert_close(features(runner), INPUTS, 1e-3)
    assert runner.fast.precision == "float32" and "cosine similarity" in capsys.readouterr().err


@needs_bfloat16
@pytest.mark.parametrize(("width", "precision"), [(8, "float32"), (2**17, "bfloat16")])
def test_a_cpu_with_bfloat16_units_uses_them_for_much_work(width, precision):
    runner = placed(nn.Sequential(nn.Linear(8, width), nn.Linear(width, 64)))
    exact = features(runner)
    assert runner.fast.precision == "float32"
    assert_close(features(runner, np.tile(INPUTS, (12, 1)))[:5], exact, 5e-2)
    assert runner.fast.precision == precision


@pytest.mark.parametrize(("offset", "precision"), [(0, "bfloat16"), (2000, "float32")])
def test_texts_of_several_lengths_are_checked_for_bfloat16(monkeypatch, offset, precision):
    monkeypatch.setattr(device, "CPU_PROFILE", replace(device.CPU_PROFILE, precision="bfloat16"))
    monkeypatch.setattr("reelcache.extract.engine.runtime._SMALLEST_WORTH_BFLOAT16", 0)

    def network(inputs):  # only the second most common length is upset
        shift = offset * (inputs.shape[1] == 2)
        return (inputs + shift) @ torch.eye(inputs.shape[1]) - shift

    runner = Runtime("stage", CPU).place(Function(network), (64, 64))
    runner([uniform("texts", (30 - n, n)).astype(np.float32) for n in range(1, 16)])
    assert runner.fast.precision == precision


@pytest.mark.parametrize("widths", [[8, 4], [4, 8]], ids=["at once", "later"])
def test_half_precision_that_raises_is_dropped_but_not_for_an_items_fault(gpu, capsys, widths):
    def masks_as_deberta_does(inputs):
        scores = inputs @ torch.eye(inputs.shape[1], device=inputs.device)
        if inputs.shape[1] == 2:
            raise ValueError("too narrow")
        return scores.masked_fill(scores > 9, -1e38) if inputs.shape[1] == 8 else scores

    with stage_of(masks_as_deberta_does, gpu) as compute:
        for width in widths:
            assert "too narrow" in compute(INPUTS[:, :2])[0].reason
            assert not capsys.readouterr().err
            assert_close(*compute(INPUTS[:, :width]), INPUTS[:, :width])
            assert ("float16 fails" in capsys.readouterr().err) == (width == 8)
        assert compute.provenance()["precision"] == "float32"


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_long_job_is_really_compiled(on, capsys):
    network = seeded(nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    expected, runner = network(torch.tensor(INPUTS)), placed(network, on, compile_after=1e-9)
    for compiled in (False, True, True):
        assert_close(features(runner), expected, 5e-3)
        assert (COMPILING in runner.fast.speedups) == compiled
    assert "going on without" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "left"), [("at once", "float16"), ("wrong", "float16"), ("later", "float32")]
)
def test_a_compiler_that_fails_is_dropped(gpu, monkeypatch, capsys, fault, left):
    calls = []

    def compiled(inputs):
        calls.append(1)
        if fault == "at once" or (fault == "later" and len(calls) > 2):
            raise RuntimeError("no C compiler")
        return inputs if fault == "wrong" else -inputs

    monkeypatch.setattr(torch, "compile", lambda network: compiled)
    with stage_of(torch.neg, gpu, compile_after=0) as compute:
        for _ in range(4):
            np.testing.assert_array_equal(*compute(INPUTS), -INPUTS)
        assert compute.provenance()["precision"] == left
    assert capsys.readouterr().err.count("compiling") == 1


@pytest.mark.parametrize(
    ("network", "fixed_shape", "compiled"),
    [
        (nn.Linear(1, 1), True, True),
        (nn.Linear(1, 1), False, False),
        (nn.Conv2d(8, 8, 1), True, False),
    ],
)
def test_by_default_only_networks_that_fusing_does_not_serve_are_compiled(
    gpu, monkeypatch, network, fixed_shape, compiled
):
    monkeypatch.setattr(device, "GPU_PROFILE", replace(device.GPU_PROFILE, compile_after=0))
    monkeypatch.setattr(torch, "compile", lambda network: network)
    runner = placed(network, gpu, fixed_shape)
    features(runner, INPUTS[..., None, None])
    assert (COMPILING in runner.fast.speedups) == compiled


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
    assert list(runner.fast.speedups) == speedups


@in_both_precisions
@pytest.mark.parametrize("network", [Residual, Stacked, Branching])
def test_fusing_keeps_the_outputs(network, precision, tolerance, speedups):
    [fused] = fused_parts(network().eval(), "plain").values()
    assert sum(isinstance(module, FusedConvolution) for module in fused.modules()) == 4
    assert_fusing_keeps_the_outputs(network, tolerance, speedups, precision=precision)


def test_the_first_block_stays_in_float32_where_that_saves_bfloat16():
    layer, inputs, signal = cancelling()
    copying = nn.Conv2d(2, 2, 1, bias=False)
    copying.weight.data = torch.eye(2).view(2, 2, 1, 1)
    runner = placed(nn.Sequential(copying, layer), precision="bfloat16")
    assert_close(features(runner, inputs), signal, 1e-2)
    assert runner.fast.speedups == ["bfloat16", FUSING, CAREFUL]


@needs_bfloat16
def test_a_linear_layer_in_bfloat16_does_not_round_its_bias():
    layer = nn.Linear(1, 1).requires_grad_(False)
    layer.weight[:], layer.bias[:] = -1, 1025
    with torch.autocast("cpu", torch.bfloat16):
        assert FusedLinear(layer)(torch.full((1, 1), 1024.0)).item() == 1


@needs_bfloat16
def test_a_linear_layer_follows_the_precision_however_long_it_has_worked(monkeypatch):
    monkeypatch.setattr(products, "onednn_wins_in_float32", lambda: True)
    layer, inputs = nn.Linear(8, 8).requires_grad_(False), torch.tensor(INPUTS)
    fused = FusedLinear(layer)
    for halved in [False] * 20 + [True, False]:
        with torch.autocast("cpu", enabled=halved):
            found = fused(inputs)
        assert_close(found.float(), layer(inputs), 2e-2 if halved else 1e-5)


class Block(nn.Module):
    """Two kinds of attention, and activations that a linear layer may and may not absorb."""

    def __init__(self, activation):
        super().__init__()
        self.patches, self.mixing = nn.Conv2d(128, 64, 1, padding="valid"), nn.Linear(64, 192)
        self.mlp = nn.Sequential(nn.Linear(64, 96), activation, nn.Linear(96, 64, bias=False))
        self.pooling = nn.MultiheadAttention(64, 4, batch_first=True)

    def forward(self, maps, mask=None):
        tokens = self.patches(maps).flatten(2).mT
        heads = self.mixing(tokens).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask)
        tokens = tokens + self.mlp(mixed.transpose(1, 2).flatten(2))
        return tokens + self.pooling(tokens[:, :1], tokens, tokens)[0]


@in_both_precisions
@pytest.mark.parametrize(
    ("activation", "absorbed"),
    [
        (nn.GELU(), ("gelu", "none")),
        (nn.GELU("tanh"), ("gelu", "tanh")),
        (nn.ReLU(inplace=True), ("relu", "")),
        (nn.ReLU6(), None),
        (nn.Softmax(2), None),
    ],
)
def test_a_cpu_fuses_transformers_too(
    monkeypatch, activation, absorbed, precision, tolerance, speedups
):
    network = partial(Block, activation)
    parts = fused_parts(network().eval(), "onednn").values()
    found = {m.activation for part in parts for m in part.modules() if isinstance(m, FusedLinear)}
    assert found - {Activation()} == ({absorbed} if absorbed else set())
    for wins in (False, True):
        monkeypatch.setattr(products, "onednn_wins_in_float32", lambda wins=wins: wins)
        assert_fusing_keeps_the_outputs(network, tolerance, speedups, precision=precision)


def test_bfloat16_gives_right_features_on_any_cpu():
    network = partial(Block, nn.GELU())
    maps = uniform("maps", (2, 128, 9, 6)).astype(np.float32)
    found = features(placed(seeded(network()), precision="bfloat16"), maps)
    assert_close(found, seeded(network())(torch.tensor(maps)), 3e-2)


@needs_bfloat16
@pytest.mark.parametrize("most_scores", [1, 50, 200, 2**19])
@pytest.mark.parametrize("few_keys", [0, 64])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.ones(7, 9).triu() > 0}],
    ids=str,
)
def test_attention_in_bfloat16_is_torchs_in_pieces_of_any_size(
    monkeypatch, most_scores, few_keys, options
):
    monkeypatch.setattr(products, "_FEW_KEYS", few_keys)
    monkeypatch.setattr(products, "_MAX_SCORES", most_scores)
    shapes = {"query": (2, 5, 7, 16), "key": (2, 5, 9, 16), "value": (2, 5, 9, 8)}
    inputs = {name: torch.tensor(uniform(name, shape)).float() for name, shape in shapes.items()}
    expected = nn.functional.scaled_dot_product_attention(**inputs, **options)
    with torch.autocast("cpu", torch.bfloat16), products.FastAttention():
        found = nn.functional.scaled_dot_product_attention(**inputs, **options)
    assert_close(found.float(), expected, 2e-2)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float32", 1e-4), pytest.param("bfloat16", 2e-2, marks=needs_bfloat16)],
)
@pytest.mark.parametrize("best_score", [0.0, 45.0, 63.0, 200.0])
def test_long_attention_is_torchs_however_high_its_scores(
    monkeypatch, precision, tolerance, best_score
):
    monkeypatch.setattr(products, "_MAX_SCORES", 4)
    monkeypatch.setattr(products, "onednn_wins_in_float32", lambda: True)
    query, value = torch.ones(1, 2, 5, 1), torch.eye(4).expand(1, 2, 4, 4)
    key = torch.tensor([best_score, best_score - 1, 1 - best_score, -best_score]).repeat(1, 2, 1)
    expected = nn.functional.scaled_dot_product_attention(query, key[..., None], value)
    with torch.autocast("cpu", enabled=precision == "bfloat16"), products.FastAttention():
        found = nn.functional.scaled_dot_product_attention(query, key[..., None], value)
    assert_close(found.float(), expected, tolerance)


@needs_bfloat16
def test_modernbert_rounds_only_after_the_layer_that_makes_huge_states(tmp_path):
    folder = shutil.copytree(models.bert(), tmp_path / "model")
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    sizes = models.SMALL | {"num_hidden_layers": 4}
    model = hf.ModernBertModel(hf.ModernBertConfig(vocab_size=200, **ids, **sizes))
    model.layers[1].mlp.Wo.weight.data *= 1e6
    model.save_pretrained(folder)
    stage = resolve_stages({"text": {"extractor": "text", "model": str(folder)}})["text"]
    runtime = Runtime("text", CPU, EngineSettings(precision="bfloat16"))
    runner, types = stage.extractor().load(stage.weights, runtime).run, []
    for layer in runner.network.model.layers:
        layer.mlp.register_forward_hook(lambda _layer, _inputs, out: types.append(out.dtype))
    features(runner, np.arange(12).reshape(1, 2, 6))
    assert types[-4:] == [torch.float32] * 2 + [torch.bfloat16] * 2


@pytest.mark.parametrize("layers", [(), (1, 2)])
def test_a_timm_network_runs_its_fused_layers_and_not_its_own(layers):
    settings = {"model": "timm/resnet18", "weights": models.resnet18()}
    [stage] = resolve_stages({"appearance": settings | {"size": 32, "layers": layers}}).values()
    runner = stage.extractor().load(stage.weights, Runtime("stage", CPU)).run
    frames = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    expected = features(runner, frames)
    for module in runner.network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = torch.zeros_like(module.weight)
    np.testing.assert_array_equal(features(runner, frames), expected)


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
    assert_fusing_keeps_the_outputs(Shortcut, 5e-3, [], on=gpu)
    assert "fusing layers fails (AttributeError" in capsys.readouterr().err


@pytest.mark.parametrize(("groups", "speedups"), [(1, ["float16", FUSING]), (3, [TF32, FUSING])])
def test_grouped_3d_convolutions_stay_in_tf32(gpu, groups, speedups):
    trunk = nn.Sequential(nn.Conv3d(3, 9, 3, groups=groups), nn.BatchNorm3d(9), nn.ReLU())
    network = ClipEncoder(Normalize((0.5,) * 3, (0.2,) * 3), seeded(trunk))
    clips = np.random.default_rng(0).integers(0, 256, (40, 4, 16, 16, 3), np.uint8)
    expected, runner = network(torch.tensor(clips))["features"], placed(network, gpu, batch_size=8)
    assert_close(features(runner, clips), expected, 1e-2)
    assert runner.fast.speedups == speedups
