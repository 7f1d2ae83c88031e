"""The encoders of `light` and `modern` on a CPU, against serial scripts on OpenVINO.

    python -m benchmarks.encoders CLIPS SOUNDS [NAME ...]

CLIPS and SOUNDS are folders of short files, such as J-HMDB's and RAVDESS's. The weights are real.
A whole run includes loading the model. The steady rate starts after the script's first result, and
after reelcache's last check of its speed-ups. It needs the `bench` extra.
"""

import argparse
import shutil
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.extraction import extraction
from benchmarks.support import inputs
from benchmarks.support.openvino_scripts import Detections, Pictures, Script, Sounds, Texts
from reelcache.extract.engine.runtime import Runner
from reelcache.features.datasets import read_source


class Encoder(NamedTuple):
    stage: str
    script: Script
    count: int  # of files or questions
    settings: tuple[tuple[str, object], ...] = ()


_RESNET18, _DETR = "timm/resnet18.a1_in1k", "facebook/detr-resnet-50"
_SIGLIP = "google/siglip2-base-patch16-224"
ENCODERS = {
    "siglip2": Encoder("appearance", Pictures(_SIGLIP, 2), 14, (("frames", 2),)),
    "resnet18": Encoder("appearance", Pictures(_RESNET18), 32),
    "resnet50": Encoder("appearance", Pictures("timm/resnet50.a1_in1k"), 12),
    "motion": Encoder("motion", Pictures(_RESNET18, differences=True), 32),
    "dinov2": Encoder("image", Pictures("facebook/dinov2-small", 0), 200),
    "detr400": Encoder("detections", Detections(_DETR, 400), 16, (("size", 400),)),
    "detr600": Encoder("detections", Detections(_DETR, 600), 16, (("size", 600),)),
    "whisper": Encoder("audio", Sounds("openai/whisper-tiny"), 96),
    "minilm": Encoder("text", Texts("sentence-transformers/all-MiniLM-L6-v2"), 1200),
    "modernbert": Encoder("text", Texts("answerdotai/ModernBERT-base"), 400),
}


class Timing(NamedTuple):
    rows: Any  # by id
    seconds: float
    rate: float  # the steady one


def table_row(name: str, media: Path, folder: Path) -> list[str]:
    stage, script, count, own = ENCODERS[name]
    settings = {f"{stage}.{key}": value for key, value in (("model", script.model), *own)}
    source, items = _source(stage, media, folder / "all", count)
    some, few = _source(stage, media, folder / "some", count, count // 4 if count < 256 else 40)

    # Each side's float32 is its reference, and warms it up.
    their_exact = dict(script(few, "f32"))
    exactly = settings | {"precision": "float32"}
    our_exact = extraction(some, "cpu", stages=[stage], settings=exactly)()[stage]
    our_exact = {id: our_exact[id] for id in their_exact}
    needed, alike = (0.95, 0.9) if stage == "detections" else (0.999, 0.99)
    # They decode and resize by other means, so a level of a pixel may differ.
    assert (between := _agreement(stage, our_exact, their_exact)) > alike, between

    theirs = halved = _their_run(script, items, "bf16", folder)
    if (their_agreement := _agreement(stage, halved.rows, their_exact)) < needed:
        theirs = _their_run(script, items, "f32", folder)
    ours, runner, groups = _our_run(source, stage, settings, len(items))
    return [
        name,
        f"{runner.fast.precision}, {_agreement(stage, ours.rows, our_exact):.5f}",
        f"{'bf16' if theirs is halved else 'f32'} (bf16: {their_agreement:.5f}, {halved.rate:.3g})",
        f"{len(items)}: {ours.seconds:.1f} s against {theirs.seconds:.1f} s",
        f"{ours.rate:.3g} against {theirs.rate:.3g}",
        f"{ours.rate / theirs.rate:.2f}",
        _share_of_limit(runner, max(groups, key=lambda group: group.starts[-1])),
    ]


def _their_run(script, items, precision, folder):
    started, rows, first = time.perf_counter(), {}, 0.0
    with (folder / "features").open("wb") as file:
        for id, values in script(items, precision):
            rows[id], first = values.astype(np.float16), first or time.perf_counter()
            file.write(rows[id].tobytes())
    ended = time.perf_counter()
    return Timing(rows, ended - started, (len(items) - script.at_once) / (ended - first))


def _our_run(source, stage, settings, count):
    """Also its runner, and the inputs of the call in which the last check took place."""
    run, done, checked = Runner._run, 0, None

    def noting(runner, groups, keep):
        nonlocal done, checked
        untried, outputs = len(runner.untried), run(runner, groups, keep)
        done += sum(group.starts[-1] for group in groups)
        if len(runner.untried) < untried:
            checked = time.perf_counter(), done, runner, groups
        return outputs

    started = time.perf_counter()
    with patch.object(Runner, "_run", noting):
        rows = extraction(source, "cpu", stages=[stage], settings=settings)()[stage]
    ended, (then, before, runner, groups) = time.perf_counter(), checked
    rate = count * (1 - before / done) / (ended - then)
    return Timing(rows, ended - started, rate), runner, groups


def _source(stage, media, folder, count, few=None):
    """What reelcache is given, and its items for the script: all, or only a few of them."""
    folder.mkdir()
    if stage == "text":
        inputs.write_questions(source := folder / "questions.csv", few or count)
        return source, list(read_source(source).annotations.texts())
    (source := folder / "files").mkdir()
    files = sorted(path for path in media.rglob("*") if path.is_file())
    chosen = [(n, files[n * len(files) // count]) for n in range(count)][-(few or count) :]
    return source, [Path(shutil.copy(p, source / f"{n:04}{p.suffix}")) for n, p in chosen]


def _agreement(stage, found, exact):
    """The least cosine of a frame, clip, sound or text; or 1 - the largest change of a score."""
    agreements = []
    for id in exact:
        one, other = (torch.tensor(np.asarray(rows[id], np.float64)) for rows in (found, exact))
        if stage in ("text", "detections"):
            one, other = one.flatten(), other.flatten()
        if stage == "detections":
            count = min(int((scores >= 0.95).sum()) for scores in (one, other))
            one, other = (scores.topk(count).values for scores in (one, other))
            agreements += (1 - (one - other).abs()).tolist()
        else:
            agreements += torch.cosine_similarity(one, other, dim=-1).flatten().tolist()
    return min(agreements)


@torch.inference_mode()
def _share_of_limit(runner, inputs):
    """One batch of the run's inputs on one core, against the best rate of a lone product."""
    rows = torch.cat([torch.as_tensor(stack) for stack in inputs.stacks])
    batch, threads = rows[torch.arange(runner.batch_size) % len(rows)], torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = _cpu_seconds(partial(runner.fast, batch), 4) / len(batch)
    left, right = torch.randn(2, 768, 768, dtype=getattr(torch, runner.fast.precision))
    operands = left, torch.ops.mkldnn._reorder_linear_weight(right, 768), None, "none", [], ""
    limit = 2 * 768**3 / _cpu_seconds(partial(torch.ops.mkldnn._linear_pointwise, *operands), 50)
    torch.set_num_threads(threads)

    runner.fast.use(())
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    formulas = {attention: lambda *shapes, **_: sdpa_flop_count(*shapes[:3])}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        runner.fast(batch[:1])
    share = counter.get_total_flops() / seconds / limit
    return f"{1000 * seconds:.3g} ms, {share:.0%} of {limit / 1e9:.0f} GFLOP/s"


def _cpu_seconds(call, repeats):
    return min(timeit.repeat(call, timer=time.thread_time, number=1, repeat=repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("sounds", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ENCODERS)}")
    arguments = parser.parse_args()
    print(
        "| Encoder | Our precision and least cosine | OpenVINO's | The whole run | Items a second, "
        "steadily | Ratio | An input on one core |\n|---|---|---|---|---|---|---|"
    )
    for name in arguments.names or ENCODERS:
        media = arguments.sounds if ENCODERS[name].stage == "audio" else arguments.clips
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(table_row(name, media, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
