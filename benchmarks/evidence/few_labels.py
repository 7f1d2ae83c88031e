"""Default settings on few labelled clips, beside the probe. The clips are a stand-in.

    python -m benchmarks.evidence.few_labels DATA WORK

A clip's features are the embedding of its NExT-QA video's model-written caption, and its label is
the action that another model saw in the video, of the ten commonest.
"""

import argparse
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.evidence.nextqa_stand_in import StandIn
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.common.settings import parse_assignments
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model

REPORTED_SEEDS = [201, 202, 203, 204, 205]  # the defaults were fixed on others


def write_dataset(location: Path, world: StandIn, training: int, seed: int) -> None:
    """`training` clips train, and the others of their classes are val."""
    actions = {video: action for video, (_, action) in world.described.items()}
    commonest = dict(Counter(actions.values()).most_common(10))
    videos = np.random.default_rng(seed).permutation(
        [v for v in actions if actions[v] in commonest]
    )
    questions = {
        id: Question(id, "train" if number < training else "val", "", (id,), label=actions[id])
        for number, id in enumerate(videos.tolist())
    }
    annotations = Annotations("classification", {id: Media(id) for id in questions}, questions)
    with DatasetWriter(Store.create(location), "clips", annotations) as writer:
        for stage, part in (("appearance", np.s_[:192]), ("motion", np.s_[192:])):
            writer.add_stage(stage, {"stand-in": stage})
            for id in questions:
                writer.add(stage, id, {"features": world.vectors[id][:1, part].half().numpy()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--clips", type=int, default=120)
    parser.add_argument("--models", nargs="+", default=["probe", "hga", "lm"])
    parser.add_argument("--seeds", nargs="+", type=int, default=REPORTED_SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores
    arguments.work.mkdir(parents=True, exist_ok=True)
    world, found = StandIn(arguments.data, arguments.work), defaultdict(list)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as name:
            store = Path(name, "store")
            write_dataset(store, world, arguments.clips, seed)
            values = {"probe": False, "seed": seed} | parse_assignments(arguments.set)
            for model in arguments.models:
                out = Path(name, model)
                result = train_model(model, store, "clips", out, settings=values, report=False)
                found[model].append(result["accuracy"])
    for model, accuracies in found.items():
        spread = f" ± {statistics.stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
        print(f"{model}: {statistics.fmean(accuracies):.1f}{spread} {accuracies}", flush=True)


if __name__ == "__main__":
    main()
