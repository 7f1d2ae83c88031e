"""The examples of the pages on data, as written."""

import re
from pathlib import Path

import numpy as np

from reelcache.features.datasets import read_questions
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.exchange import export_features, import_features

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    segments, pairs = examples("reference/tables.md", "csv")
    [labels], [choices] = (examples(f"how-to/{job}.md", "csv") for job in ("classify", "questions"))
    found = []
    for example in (labels, choices, pairs):
        Path("questions.csv").write_text(example)
        found.append(read_questions("questions.csv").annotations)
    assert [each.kind for each in found] == ["classification", "choices", "pairs"]
    answers = [[q.answer for q in each.questions.values()] for each in found[1:]]
    assert answers == [[0, 0, 1], [0, 1]]
    Path("questions.csv").write_text(choices)
    Path("segments.csv").write_text(segments)
    assert "match.mp4#t=2710,2718.5" in read_questions("segments.csv").annotations.media
    Path("captions.csv").write_text(examples("how-to/feature-files.md", "csv")[0])
    captions = import_features("questions.csv", "captions.csv", "store", "captioned")
    assert captions["stages"]["captions"]["imported"] == 2

    with DatasetWriter(Store.create("store"), "mine", found[1]) as writer:
        for stage, shape in [("appearance", (8, 16, 4)), ("motion", (8, 4))]:
            writer.add_stage(stage, {"stage": stage})
            for n, id in enumerate(found[1].media, 1):
                writer.add(stage, id, {"features": np.full(shape, n, np.float16)})
        writer.add_stage("text", {"stage": "text"}, "text")
        for text in found[1].texts():
            writer.add("text", text.id, {"features": np.ones((len(text.joined), 4), np.float16)})
    export_features("store", "mine", "zarr", "exported")

    names = {}
    for example in examples("how-to/own-trainer.md", "python") + examples(
        "how-to/feature-files.md", "python"
    ):
        exec(example, names)
    assert names["text_BKLD"].shape[2] == names["lengths_BK"].max()
    assert names["frame"]["type"].tolist() == ["why", "what", "who"]
    assert names["motion_NCD"][:, 0, 0].tolist() == [1, 2]
    assert names["mean_D"].tolist() == [1.5] * 4
    assert names["ids"].tolist() == ["kitchen/001.mp4", "garden/002.mp4"]
    assert names["appearance"][1].mean().compute() == 2
    assert names["motion_QCD"].values[:, 0, 0].tolist() == [1, 1, 2]
