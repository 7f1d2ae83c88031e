import json

import numpy as np
import pytest

from reelcache.features.common.errors import UsageError
from reelcache.features.tasks.predictions import read_predictions
from reelcache.pipelines.debias import debias
from tests.train.pairs import in_process, pair_annotations

DATA = pair_annotations(sizes=(9, 60, 9))


@pytest.fixture
def pacs(tmp_path):
    files = {"objects.json": {}}
    for media in DATA.media.values():
        files["objects.json"][media.id] = {"materials": media.labels, "bounding_box": [0, 0, 9, 9]}
    for question in DATA.questions.values():
        file = files.setdefault(f"{question.split}_data{'_mat' * (question.type != 'qa')}.json", {})
        pair, key = question.id.split("/")
        file.setdefault(pair, {})[key] = {"text": question.text, "label": question.answer}
    (tmp_path / "pacs").mkdir()
    for name, document in files.items():
        (tmp_path / "pacs" / name).write_text(json.dumps(document))
    return tmp_path / "pacs"


def misled_scores(splits=("val", "test"), type="qa"):
    """Both models follow a picture that is right half the time; one also hears the truth."""
    rng, visual, audiovisual = np.random.default_rng(0), {}, {}
    for question in DATA.questions.values():
        if question.split in splits and question.type == type:
            seen = 3 * np.eye(2)[rng.integers(2)] - 4
            visual[question.id] = seen.tolist()
            audiovisual[question.id] = (np.eye(2)[int(question.id[-1])] - 3).tolist()
    return visual, audiovisual


def saved(folder, *documents):
    paths = [folder / f"scores-{number}.json" for number in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps(document))
    return paths


def test_the_command_removes_the_visual_bias(pacs, tmp_path):
    visual, audiovisual = saved(tmp_path, *misled_scores())
    options = ["--visual", visual, "--audiovisual", audiovisual, "--out", tmp_path / "out"]
    result = json.loads(in_process("debias", pacs, *options, "--set", "fusion=sum", "--json"))
    assert result["without_cf"]["accuracy"] < 65 and result["accuracy"] == 100
    assert result["tau"] == 0.7  # the first at which (1 - τ) × 3 is under 1
    assert "object-disjoint slice of val" in result["selected_on"] and 40 < result["count"] < 70
    test = read_predictions("pacs", tmp_path / "out" / "predictions-test.json")
    assert len(test) == 18 and all(choice == int(id[-1]) for id, choice in test.items())


def test_val_fits_when_test_is_reported(pacs, tmp_path):
    files = saved(tmp_path, *misled_scores(type="material"))
    result = debias(pacs, *files, split="test")
    assert (result["task"], result["count"]) == ("binary-material", 18)
    assert result["selected_on"] == "val (120 questions)" and len(result["d"]) == 1
    assert result["accuracy"] > result["without_cf"]["accuracy"] + 20


def test_18_scores_a_row_mean_the_material_task(pacs, tmp_path):
    rng, ids = np.random.default_rng(0), misled_scores(("train", "val"), "material")[0]
    files = saved(tmp_path, *({id: rng.normal(size=18).tolist() for id in ids} for _ in range(2)))
    result = debias(pacs, *files, fit_split="train", out=tmp_path / "out")
    assert (result["task"], result["count"], len(result["d"])) == ("material", 120, 18)
    assert "trained on these train rows" in result["warnings"][0]
    assert "tau_curve" in json.loads((tmp_path / "out" / "debias.json").read_text())["analysis"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda scores: dict.fromkeys(scores, (0.25, 0.75)), {}, "holds probabilities"),
        (lambda scores: dict(list(scores.items())[1:]), {}, "1 are in only one"),
        (lambda scores: {**scores, "x/y": [1, 2]}, {}, "1 unknown questions: x/y"),
        (lambda scores: dict.fromkeys(scores, (1, 2, 3)), {}, "3 scores for"),
        (lambda scores: {}, {}, "holds no scores"),
        (dict, {"fit_split": "val"}, "which is reported"),
        (dict, {"split": "test"}, "no labelled and scored split 'test'"),
    ],
)
def test_bad_input(pacs, tmp_path, change, options, message):
    visual, audiovisual = misled_scores()
    with pytest.raises(UsageError, match=message):
        debias(pacs, *saved(tmp_path, change(visual), audiovisual), **options)
