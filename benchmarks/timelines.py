"""A timeline at half overlap on a real recording, with real weights. Loading them is included."""

import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import reelcache
from benchmarks.harness import Comparison, compare
from benchmarks.support.inputs import DATA
from reelcache.extract.media.sampling import Windows
from reelcache.extract.stages import resolve_stages
from reelcache.features.common.documents import write_csv
from reelcache.features.common.processor import has_bfloat16_units
from reelcache.features.common.rows import Array
from reelcache.pipelines.extraction.plan import stage_records
from reelcache.pipelines.recipes import read_recipe
from reelcache.pipelines.text_embedding import embed_texts
from reelcache.train.probe.zero_shot import class_vectors

_VIDEO, _END = DATA / "videos" / "intel_people.mp4", 138  # seconds
_WINDOWS, _CLASSES = Windows(4, 2), ["a man", "a woman", "an empty room"]


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device != "cpu" or quick or not (_VIDEO.exists() and find_spec("decord")):
        return
    with tempfile.TemporaryDirectory() as name:
        folder, spans = Path(name), _WINDOWS.spans(0, _END)
        whole, each, labelled = (folder / f"{table}.csv" for table in ("whole", "each", "labelled"))
        write_csv(whole, ["video", "start", "end"], [(_VIDEO, 0, _END)])
        write_csv(each, ["video", "start", "end"], [(_VIDEO, *span) for span in spans])

        def predict(run: str | Path, table: Path, **options: Any) -> Array:
            options |= {"store": tempfile.mkdtemp(dir=folder), "gpus": "none"}
            rows = reelcache.predict(run, table, **options)["predictions"]
            return np.array([row["probabilities"] for row in rows])

        timeline = partial(predict, table=whole, window=_WINDOWS.length, hop=_WINDOWS.hop)
        spec = read_recipe("modern")["appearance"] | {"fps": 1}
        record = stage_records(resolve_stages({"appearance": spec}))["appearance"]
        classes_KD = class_vectors(embed_texts, record, _CLASSES)  # neither side is timed on these
        yield compare(
            f"`predict zero-shot`, {len(spans)} windows of 4 s, one every 2 s",
            "a script that extracts each window",
            partial(_script, spec["model"], spans, classes_KD),
            partial(timeline, "zero-shot", classes=_CLASSES),
            _agree,
            repeats=1,
        )

        rows = [(_VIDEO, 8 * n, 8 * n + 1, n % 2, "train" if n < 4 else "val") for n in range(6)]
        write_csv(labelled, ["video", "start", "end", "label", "split"], rows)
        reelcache.extract_features(labelled, folder / "store", gpus="none")
        reelcache.train_model("probe", folder / "store", "labelled", folder / "run", report=False)
        yield compare(
            "The same windows, by a probe on `light`",
            "`predict` on a table of them",
            partial(predict, folder / "run", each),
            partial(timeline, folder / "run"),
            _agree,
            repeats=1,
        )


def _script(model: str, spans: list[tuple[float, float]], classes_KD: Array) -> Array:
    """It opens the file once, batches its windows, and takes bfloat16 where that is faster."""
    import decord
    import torch
    from transformers import SiglipVisionModel

    dtype = torch.bfloat16 if has_bfloat16_units() else torch.float32
    network = SiglipVisionModel.from_pretrained(model, dtype=dtype)
    video = decord.VideoReader(str(_VIDEO), width=224, height=224)
    seconds_WF = np.array(spans)[:, :1] + np.arange(0.5, _WINDOWS.length)
    means = []
    for indices_BF in np.array_split((seconds_WF * video.get_avg_fps()).round(), len(spans) // 4):
        pixels = torch.from_numpy(video.get_batch(indices_BF.ravel().astype(int)).asnumpy())
        with torch.inference_mode():
            found = network((pixels.permute(0, 3, 1, 2) / 127.5 - 1).to(dtype)).pooler_output
        means.append(found.float().unflatten(0, indices_BF.shape).mean(1))
    logits_WK = torch.nn.functional.normalize(torch.cat(means)) @ torch.tensor(classes_KD).T
    return logits_WK.softmax(1).numpy()


def _agree(expected_WK: Array, found_WK: Array) -> None:
    """Loosely, since the script has decord's resizing."""
    assert np.abs(expected_WK - found_WK).mean() < 0.05
