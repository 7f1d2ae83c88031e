from collections import Counter

import numpy as np
import pytest
import torch

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import read_questions
from reelcache.features.store import DatasetWriter, Store
from reelcache.train.data.splits import make_splits
from reelcache.train.interface import Standardise
from reelcache.train.pacs import effects, tasks
from reelcache.train.pacs.effects import with_tau
from reelcache.train.runs.folder import Run
from reelcache.train.scored import Scored
from reelcache.train.settings import TrainSettings
from tests.train.pairs import (
    built,
    object_row,
    pair_annotations,
    stopped_after,
    text_row,
    train,
    write_pairs,
)

BACKBONES = [
    ("late-fusion", {}),
    ("late-fusion", {"head": "paper"}),
    ("audioclip", {}),
    ("token-transformer", {}),
]
MODELS = [
    *BACKBONES,
    *((f"cfpacr+{name}", {**values, "form": "paper"}) for name, values in BACKBONES),
    ("cfpacr+audioclip", {}),
    ("clip", {}),
    ("cfpacr+clip+token-transformer", {"fusion": "hm"}),
    ("late-fusion", {"inputs": "image,video,audio"}),
    ("late-fusion", {"inputs": "question,audio", "head": "paper"}),
    ("token-transformer", {"inputs": "image,video"}),
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def pacs(shared):
    return read_questions(shared / "pacs").annotations


@pytest.mark.parametrize(("name", "values"), MODELS)
def test_swapping_the_objects_swaps_the_scores(store, name, values):
    network, questions, batch_of = built(store, name, values)
    if hasattr(network, "d"):
        network.d.data.normal_()
    scores = network.eval()(batch_of(questions))
    swapped = network(batch_of([q._replace(media=q.media[::-1]) for q in questions]))
    torch.testing.assert_close(swapped, scores.flip(1), atol=1e-5, rtol=0)
    assert not torch.allclose(scores[:, 0], scores[:, 1])


@pytest.mark.parametrize("task", ["qa", "material"])
@pytest.mark.parametrize(("name", "values"), MODELS)
def test_scores_ignore_neighbours_and_every_weight_trains(store, name, values, task):
    network, questions, batch_of = built(store, name, {**values, "task": task})
    together = network.eval()(batch_of(questions))
    assert together.shape == (9, 18 if task == "material" else 2)
    torch.testing.assert_close(network(batch_of(questions[:1])), together[:1], atol=1e-4, rtol=0)
    sum(network.train().losses(batch_of(questions), None).values()).backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize(("name", "values"), MODELS[4:8])
def test_a_step_reads_no_values_and_stays_on_its_device(store, name, values):
    """Tensors on the meta device have no values, and do not mix with those of the CPU."""
    network, questions, batch_of = built(store, name, values)
    batch = {name: tensor.to("meta") for name, tensor in batch_of(questions).items()}
    sum(network.to("meta").losses(batch, None).values()).backward()
    assert network.capturable and network.d.grad.is_meta


@pytest.mark.parametrize(("name", "values"), BACKBONES)
def test_the_visual_branch_is_deaf(store, name, values):
    network, questions, batch_of = built(store, f"cfpacr+{name}", values)
    batch = batch_of(questions)
    before, after = (network.eval().outputs(b) for b in (batch, batch | {"audio": -batch["audio"]}))
    assert torch.equal(before["counterfactual"], after["counterfactual"])
    assert not torch.allclose(before["factual"], after["factual"])


def test_by_default_the_backbone_trains_as_it_would_alone(store, tmp_path):
    network, questions, batch_of = built(store, "cfpacr+audioclip", {})
    alone = built(store, "audioclip", {})[0]
    alone.branch.load_state_dict(network.audiovisual.state_dict())
    for each in (network, alone):
        sum(each.losses(batch_of(questions), None).values()).backward()
    gradients = ([w.grad for w in b.parameters()] for b in (network.audiovisual, alone.branch))
    torch.testing.assert_close(*gradients)
    result = train(store, tmp_path, "cfpacr+late-fusion", tau=3)
    assert result["gain"]["points"] == pytest.approx(
        result["accuracy"] - result["backbone"]["accuracy"]
    )
    assert result["backbone"] == result["without_cf"] and result["gain"]["points"] < 0


def test_two_confident_scores_do_not_round_to_a_tie(store):
    network, questions, batch_of = built(store, "cfpacr+late-fusion", {"fusion": "hm", "tau": 0})
    network.visual.forward = network.audiovisual.forward = lambda _: torch.tensor([[20.0, 22.0]])
    [[first, second]] = network(batch_of(questions[:1]))
    assert first < second


def test_loss_weights_scale_their_terms(store):
    found = []
    for values in ({"form": "paper"}, {"alpha": 0.5, "beta": 0.25, "gamma": 2}):
        network, questions, batch_of = built(store, "cfpacr+late-fusion", values)
        found.append(torch.stack(list(network.losses(batch_of(questions), None).values())))
    assert (found[1] / found[0]).tolist() == [0.5, 0.25, 2]


@pytest.mark.parametrize("model", ["late-fusion", "audioclip", "token-transformer"])
def test_models_learn_the_material_that_the_features_show(store, tmp_path, model):
    assert train(store, tmp_path, model, task="material", epochs=12, holdout=0)["accuracy"] == 100


def test_the_question_alone_cannot_tell_the_objects_apart(store, tmp_path):
    assert train(store, tmp_path, inputs="question")["accuracy"] == 50


def test_clip_starts_from_its_own_projection_and_uses_the_hinge(tmp_path):
    annotations = pair_annotations()
    texts = {
        ("clip_text", id): {
            "features": text_row(q)["features"][0],
            "projected": np.eye(6, dtype="f2")[0],
        }
        for id, q in annotations.questions.items()
    }
    write_pairs(tmp_path, annotations, ("clip_image", "clip_text"), gaps=texts)
    network, questions, batch_of = built(tmp_path, "clip", {})
    batch = batch_of(questions)
    cosines = batch["image"][..., 0] / batch["image"].norm(dim=-1)
    torch.testing.assert_close(network(batch) * 0.07, cosines)
    hinges = [
        max(0, 1 + c[1 - q.answer] - c[q.answer])
        for c, q in zip(cosines.tolist(), questions, strict=True)
    ]
    assert network.losses(batch, None)["answer"].item() == pytest.approx(np.mean(hinges))


def test_standardising_skips_padding():
    norm = Standardise(["x"], {"x": (1,)})
    norm.observe({"x": torch.tensor([[[1.0], [0]]]), "x.lengths": torch.tensor([1])})
    norm.observe({"x": torch.tensor([[[5.0], [0]]]), "x.lengths": torch.tensor([1])})
    norm.settle()
    assert norm({"x": torch.tensor([[1.0], [5]])}).flatten().tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cfpacr+clip", {}, "needs a backbone that hears"),
        ("cfpacr+late-fusion", {"inputs": "image"}, "audio among its inputs"),
        ("late-fusion", {"inputs": "question", "task": "material"}, "nothing to read"),
        ("late-fusion", {"inputs": "imgae"}, "'image'"),
        ("clip", {"head": "paper"}, "setting of late-fusion"),
        ("clip+audioclip", {}, "cfpacr\\+VISUAL\\+AUDIOVISUAL"),
    ],
)
def test_combinations_that_mean_nothing(store, name, values, message):
    with pytest.raises(UsageError, match=message):
        built(store, name, values)


def test_gains_are_grouped_by_material_pair():
    data = pair_annotations(sizes=(6, 30, 3))
    rows = [q for q in data.split("val") if q.type == "qa"]
    pairs = [tasks.material_pair(question, data) for question in rows]
    right = np.eye(2)[[question.answer for question in rows]]
    misled = np.array([[pair == ("glass", "metal")] for pair in pairs])
    overdone = np.array([[pair == ("metal", "wood")] for pair in pairs])
    outputs = {
        "factual": np.where(misled, -right, right),
        "counterfactual": np.where(misled, -4 * right, np.where(overdone, 4 * right, 0)),
    }
    report = with_tau(Scored("pacs", rows, outputs), 1)
    found = effects.analyse_effects(report, None, 1, data.split("train"), data)
    [gain], [loss] = found["material_pairs"]["gains"], found["material_pairs"]["losses"]
    assert gain == {
        "materials": ["glass", "metal"],
        "rows": 20,
        "training_pairs": 2,
        "before": 0,
        "after": 100,
        "gain": 100,
        "interval": pytest.approx([39.8, 100], abs=1.5),
    }
    assert (loss["materials"], loss["gain"]) == (["metal", "wood"], -100)
    assert len(found["cases"]) == 8


def test_macro_and_any_material_accuracy():
    data = pair_annotations()
    data.media["object0000"] = data.media["object0000"]._replace(labels=("glass", "soap"))
    glass, metal, other = map(tasks.MATERIALS.index, ("glass", "metal", "other"))
    cases = [
        ("object0000", glass, other),
        ("object0003", glass, glass),
        ("object0006", glass, metal),
        ("object0001", metal, metal),
    ]
    rows = [Question(id, "val", "", (id, id), tasks.MATERIALS, answer) for id, answer, _ in cases]
    scored = Scored("pacs", rows, {"scores": np.eye(18)[[guess for *_, guess in cases]]})
    figures = effects.material_figures(scored, data)
    assert figures == {"macro_accuracy": 66.67, "any_material_accuracy": 75}


def test_the_18_way_task_of_pacs(pacs):
    rows = tasks.task_questions(pacs, "material")
    counts = Counter((tasks.MATERIALS[row.answer], row.split) for row in rows)
    expected = {
        "plastic": [738, 86, 96],
        "foam": [223, 18, 34],
        "other": [161, 23, 15],
        "goo": [15, 6, 6],
    }
    for material, numbers in expected.items():
        assert [counts[material, split] for split in ("train", "val", "test")] == numbers
    assert Counter(row.split for row in rows) == {"train": 3460, "val": 444, "test": 445}
    assert {row.text for row in rows} == {tasks.MATERIAL_PROMPT}
    for row in rows:
        assert row.answer in map(tasks.material_class, pacs.media[row.media[0]].labels)


def test_rebalancing_and_support_on_pacs(pacs):
    rows = [row for row in tasks.task_questions(pacs, "qa") if row.split == "train"]
    for power, effective_size in ((0.5, 7065), (1, 2239)):
        weights = tasks.rebalancing_weights(rows, pacs, power)
        assert round(weights.sum() ** 2 / (weights**2).sum()) == effective_size
    support = effects.training_pair_counts(rows, pacs)
    assert (support["foam", "wood"], support["ceramic", "foam"]) == (21, 5)  # the paper's Fig. 5
    val = [row for row in tasks.task_questions(pacs, "qa") if row.split == "val"]
    assert len({tasks.material_pair(row, pacs) for row in val}) == 77


def test_the_slice_of_pacs_shares_no_object_and_wastes_few_rows(pacs):
    splits = make_splits(
        tasks.task_questions(pacs, "qa"), TrainSettings(), "val", lambda q: q.media
    )
    objects = [{id for row in rows for id in row.media} for rows in (splits.train, splits.select)]
    assert not objects[0] & objects[1]
    assert len(splits.select) > 900 and len(splits.train) > 9000


def test_audioclip_prefers_its_own_tower_and_a_run_on_clap_goes_on(tmp_path):
    def read(out, **settings):
        result = train(store, tmp_path / out, "audioclip", **settings)
        stand_ins = [line for line in result["warnings"] if "Stand-in" in line]
        return Run.open(tmp_path / out).stages.keys() - {"clip_image", "clip_text"}, stand_ins

    stages = ("clip_image", "clip_text", "clap")
    store = write_pairs(tmp_path / "store", stages=stages)
    with stopped_after(3):
        train(store, tmp_path / "before", "audioclip")
    annotations = pair_annotations()
    with DatasetWriter(Store.open(store), "pairs", annotations) as writer:
        writer.add_stage("audioclip", {"extractor": "audioclip"}, "media")
        for id, media in annotations.media.items():
            writer.add("audioclip", id, object_row("audioclip", media))
    on_clap = {"clap"}, ["Stand-in: CLAP takes the place of AudioCLIP's audio tower."]
    assert read("before") == read("named", clap="clap") == on_clap
    assert read("after") == ({"audioclip"}, [])
