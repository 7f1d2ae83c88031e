"""The models beside simple rivals: real questions, stand-in evidence and a non-standard split.

    python -m benchmarks.evidence.lm_nextqa DATA WORK [--rows features mlp] [--seeds 3]

It goes on from what WORK holds. Val chooses nothing, and the settings were
fixed on a quarter of the training videos.
"""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.evidence.nextqa_stand_in import StandIn, video_of
from reelcache.features.annotations import Question
from reelcache.features.common.settings import parse_assignments
from reelcache.features.tasks.metrics import bootstrap_interval, score_predictions
from reelcache.pipelines.training import train_model
from reelcache.train.data.batches import Batches
from reelcache.train.inference import load_run
from reelcache.train.loop.fitting import score
from reelcache.train.runs.folder import Run

_LM = {"epochs": 1, "holdout": 0, "precision": "bfloat16"}
_OPEN = _LM | {"batch_size": 64}
_VECTORS = {"evidence": "appearance,motion"}
ROWS: dict[str, tuple[str, str, dict[str, Any]]] = {  # the model, the dataset and the settings
    "probe": ("probe", "own", {}),
    "hga": ("hga", "own", {}),
    "features": ("lm", "choices", _LM | _VECTORS),
    "blind": ("lm", "choices", _LM | {"evidence": "none"}),
    "captions": ("lm", "choices", _LM),
    "more-questions": ("lm", "more-choices", _LM | {"batch_size": 32}),
    "open": ("lm", "open", _OPEN | _VECTORS),
    "open-captions": ("lm", "open", _OPEN | {"evidence": "captions"}),
    "open-blind": ("lm", "open", _OPEN | {"evidence": "none"}),
    "open-probe": ("probe", "open-text", {}),
    "open-probe-blind": ("probe", "open-text-alone", {}),
}
RIVALS = ("cosine", "mlp", "mlp-blind")


def with_other_videos(run: Run) -> Mapping[str, int]:
    """The run's val predictions when each question gets the next video's evidence."""
    questions = run.scored().questions
    videos = sorted({question.media for question in questions})
    other = dict(zip(videos, videos[1:] + videos[:1], strict=True))
    _, network, read, *_ = load_run(run)
    cpu = torch.device("cpu")
    swapped = sorted((q._replace(media=other[q.media]) for q in questions), key=_length)
    data, shapes, classes = run.open_dataset(), run.record.shapes, run.record.classes
    batches = Batches(swapped, read.scoring, data, read.index, cpu, shapes, classes=classes)
    batches.keep_on_device(float("inf"))
    with torch.autocast("cpu", torch.bfloat16):
        return score(network, batches, run.kind, 16).predictions


def _length(question: Question) -> int:
    return len(question.text) + sum(map(len, question.choices))


def rival(name: str, world: StandIn, seed: int) -> Mapping[str, int]:
    """On the encoder's frozen vectors: the choice most like the evidence, or a small MLP."""
    questions = list(world.choices.questions.values())
    asked_N1D = world.embed("questions", [q.text for q in questions])[:, None]
    choices_NKD = world.embed("choices", [c for q in questions for c in q.choices]).unflatten(
        0, (-1, 5)
    )
    seen_N2D = torch.stack([world.vectors[video_of(q)] for q in questions]) * (name != "mlp-blind")
    views_N3D = torch.cat([asked_N1D, seen_N2D], 1)
    cosines_NK3 = choices_NKD @ views_N3D.mT
    trains_N = torch.tensor([question.split == "train" for question in questions])
    answers_N = torch.tensor([question.answer for question in questions])
    torch.manual_seed(seed)
    width = choices_NKD.shape[-1]
    mlp = nn.Sequential(nn.Dropout(0.3), nn.Linear(4 * width, 128), nn.ReLU(), nn.Linear(128, 1))
    weigh = nn.Linear(3, 1)

    def scores(rows: Tensor) -> Tensor:
        products_BKD = (choices_NKD[rows, :, None] * views_N3D[rows, None]).flatten(2) * width**0.5
        hidden: Tensor = mlp(torch.cat([choices_NKD[rows], products_BKD], -1))
        found: Tensor = hidden + 10 * weigh(cosines_NK3[rows])
        return found[..., 0]

    val = (~trains_N).nonzero()[:, 0]
    if name == "cosine":
        chosen = cosines_NK3[val].sum(-1).argmax(1)
    else:
        groups = [{"params": mlp.parameters()}, {"params": weigh.parameters(), "lr": 1e-2}]
        optimizer, training = torch.optim.AdamW(groups, 1e-3, fused=True), trains_N.nonzero()[:, 0]
        for _ in range(4):
            for rows in training[torch.randperm(len(training))].split(64):
                nn.functional.cross_entropy(scores(rows), answers_N[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
        mlp.eval()
        chosen = scores(val).argmax(1)
    return {questions[n].id: k for n, k in zip(val.tolist(), chosen.tolist(), strict=True)}


def report(
    name: str,
    kind: str,
    questions: Sequence[Question],
    seeds: Sequence[Mapping[str, int]],
    classes: Sequence[str] = (),
) -> None:
    each = [score_predictions(kind, questions, found, classes)["accuracy"] for found in seeds]
    low, high = bootstrap_interval(kind, questions, seeds)
    print(f"{name}: {statistics.fmean(each):.2f} ({low} to {high}), by seed {each}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", nargs="+", choices=[*RIVALS, *ROWS], default=[*RIVALS, *ROWS])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores
    arguments.work.mkdir(parents=True, exist_ok=True)
    world, seeds = StandIn(arguments.data, arguments.work), range(arguments.seeds)
    for name in arguments.rows:
        if name in RIVALS:
            found = [rival(name, world, seed) for seed in seeds]
            report(name, world.choices.kind, world.choices.split("val"), found)
            continue
        model, dataset, values = ROWS[name]
        world.write(dataset)
        values = values | {"probe": False, "device": "cpu"} | parse_assignments(arguments.set)
        folders = [arguments.work / "-".join([name, *arguments.set, str(seed)]) for seed in seeds]
        for seed, out in enumerate(folders):
            settings = values | {"seed": seed}
            train_model(model, world.store, dataset, out, settings=settings, report=False)
        runs = [Run.open(folder) for folder in folders]
        kind, questions, classes = runs[0].kind, runs[0].scored().questions, runs[0].record.classes
        report(name, kind, questions, [run.scored().predictions for run in runs], classes)
        if model == "lm" and not classes and values.get("evidence") != "none":
            swapped = [with_other_videos(runs[0])]
            report(f"{name}, with another video's evidence", kind, questions, swapped, classes)


if __name__ == "__main__":
    main()
