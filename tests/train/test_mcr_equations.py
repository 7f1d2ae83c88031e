"""MCR's equations, and IGV's passes, on small cases worked out apart from the code."""

import math
from functools import partial
from typing import get_args

import pytest
import torch
from torch import tensor
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.support.videoqa_batches import LABELS
from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.train.videoqa.backbone import Backbone, Encoding, Words
from reelcache.train.videoqa.methods.common import Indicator, Selection, draw_partners, select
from reelcache.train.videoqa.methods.igv import IGV
from reelcache.train.videoqa.methods.mcr import (
    MCR,
    Insertion,
    describe_keywords,
    describe_objects,
    insert,
    objects_of,
    plan_insertion,
)
from reelcache.train.videoqa.settings import MCRLoss, VideoQASettings
from tests.train.choices import TINY, tiny_network


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Product(Backbone):
    """A score is the sum of the video's motion times the sum of the text's words."""

    def encode_video(self, clips):
        return clips.motion.sum((1, 2))[:, None, None]

    def encode_text(self, words):
        states = words.vectors * words.mask[..., None]
        return Encoding(states, states.sum(2), words.lengths)

    def fuse(self, video, text):
        return video * text.final

    def score(self, video, candidates, question, valid):
        return self.fuse(video, candidates)[..., 0]


class Fixed(torch.nn.Module):
    """An indicator that always makes the given choice."""

    def __init__(self, chosen):
        super().__init__()
        self.chosen = tensor(chosen).float()

    def forward(self, *inputs):
        self.inputs = inputs
        return Selection(self.chosen, self.chosen)


def worked_case(method=MCR, **settings):
    """Three one-clip videos with motion 1, 2 and 1, whose objects are (2, 4, 9), (1, 3) and none.

    Each question is one word, 0, and its candidates are (.1, .2), (.4) and (-.3, .1, .1).
    """
    objects = tensor([[2.0, 4, 9], [1, 3, 0], [0, 0, 0]])[..., None, None]
    text = tensor([[0, 0.1, 0.2, 0], [0, 0.4, 0, 0], [0, -0.3, 0.1, 0.1]])
    batch = {
        "text": text.expand(3, 3, 4)[..., None],
        "tokens": torch.zeros(3, 3, 4).long(),
        "text.lengths": tensor([3, 2, 4]).expand(3, 3),
        "spans": tensor([[[0, 1], [1, end]] for end in (3, 2, 4)]).expand(3, 3, 2, 2),
        "appearance": torch.zeros(3, 1, 1, 1),
        "motion": tensor([1.0, 2, 1]).view(3, 1, 1),
        "objects": torch.zeros_like(objects),
        "objects.motion": objects,
        "objects.boxes": torch.zeros(3, 3, 1, 4),
        "objects.categories": torch.zeros(3, 3).long(),
        "objects.mask": objects[..., 0] > 0,
        "answer": tensor([0, 0, 1]),
        "valid": torch.ones(3, 3, dtype=torch.bool),
        "media": torch.arange(3),
    }
    shapes = {name: rows.shape[1:] for name, rows in batch.items()} | {"text": (1,)}
    settings = VideoQASettings(width=2, trainable_words=0, **settings)
    if method is IGV:
        return IGV(Product, shapes, settings), batch
    network = MCR(Product, shapes, settings, [])
    network.visual = Fixed([[1, 1, 0], [1, 0, 0], [0, 0, 0]])
    network.textual = Fixed([[[0, 0, 1, 0], [0, 1, 0, 0], [0, 1, 0, 0]]] * 3)
    return network, batch


SUMS = (0.3, 0.4, -0.1)  # of each candidate's words; their mean is 0.2


def xe(video, answer, sums=SUMS):
    return math.log(sum(math.exp(video * s) for s in sums)) - video * sums[answer]


def mse(video, original_video, sums=SUMS):
    return sum((video * s - original_video * 0.2) ** 2 for s in sums) / 3


def values(losses):
    return pytest.approx({name: loss.item() for name, loss in losses.items()}, abs=1e-5)


def test_equations_6_7_10_11_and_13():
    network, batch = worked_case(lambda1=0.5)
    assert values(network.losses(batch, "visual")) == {
        "answer": (xe(1, 0) + xe(2, 0) + xe(1, 1)) / 3,
        "causal_objects": 0.5 * (xe((2 + 4) / 2, 0) + xe(1, 0)) / 2,
        "other_objects": 0.5 * (mse(9, 1) + mse(3, 2)) / 2,
        "mixed_objects": 0.5 * (xe((2 + 4 + 3) / 3, 0) + xe((1 + 9) / 2, 0)) / 2,
    }


def slope(loss, video):
    return (loss(video + 1e-6) - loss(video - 1e-6)) / 2e-6


def test_equation_11_s_gradients_to_the_choice_of_objects():
    """Weighing an object in moves a mean by (object - mean) / count, in a set of one too."""
    network, batch = worked_case()
    chosen = network.visual.chosen.requires_grad_()
    losses = network.losses(batch, "visual")
    first, second = tensor([2.0, 4, 9]), tensor([1.0, 3])
    right = partial(xe, answer=0)
    expected = {
        "causal_objects": (slope(right, 3) * (first - 3) / 2, slope(right, 1) * (second - 1)),
        "other_objects": (
            slope(partial(mse, original_video=1), 9) * (9 - first),
            slope(partial(mse, original_video=2), 3) * (3 - second),
        ),
        "mixed_objects": (  # nothing comes from the video that borrows the objects
            slope(right, 3) * (first - 3) / 3,
            slope(right, 5) * (second - 5) / 2,
        ),
    }
    for name, rows in expected.items():
        [found] = torch.autograd.grad(losses[name], chosen, retain_graph=True)
        assert_close((found[0], found[1, :2]), [row / 2 for row in rows], msg=name)


def test_the_indicator_learns_to_reject_items_as_well_as_to_choose_them():
    """As in training: one item is worth much, and later the others turn out to do a little harm."""
    indicator, kinds = Indicator(8, 16, 32, temperature=1), torch.randn(4, 16)
    optimizer = torch.optim.Adam(indicator.parameters(), 3e-3)
    for harm in [0] * 75 + [0.02] * 75:
        items = kinds + torch.randn(64, 4, 16) / 2
        selection = indicator(torch.randn(64, 8), items, torch.ones(64, 4, dtype=torch.bool))
        optimizer.zero_grad()
        costs = tensor([-1, harm, harm, harm]) + 0.3 * torch.randn(64, 4)
        (selection.chosen * costs).mean().backward()
        optimizer.step()
    probabilities = selection.margin.sigmoid()
    assert probabilities[:, 0].mean() > 0.9 > 0.4 > probabilities[:, 1:].mean()


def test_equations_12_and_13():
    network, batch = worked_case(lambda2=2)
    batch["answer"] = tensor([0, 0, 0])  # 1 is predicted, so its keyword .4 goes to candidate 2
    keywords, others, hard = (0.2, 0.4, -0.3), (0.1, 0, 0.2), (0.3, 0.4, -0.1 + 0.4)
    assert values(network.losses(batch, "textual")) == {
        "answer": sum(xe(video, 0) for video in (1, 2, 1)) / 3,
        "keywords": 2 * sum(xe(video, 0, keywords) for video in (1, 2, 1)) / 3,
        "other_words": 2 * sum(mse(video, video, others) for video in (1, 2, 1)) / 3,
        "hard_negatives": 2 * sum(xe(video, 0, hard) for video in (1, 2, 1)) / 3,
    }


def test_equation_13_with_both_modules_is_the_sum_of_their_terms():
    network, batch = worked_case(lambda1=0.5, lambda2=2)
    batch["answer"] = tensor([0, 0, 0])
    apart = network.losses(batch, "visual") | network.losses(batch, "textual")
    assert_close(network.losses(batch, "both"), apart)


@pytest.mark.parametrize("omitted", get_args(MCRLoss))
def test_an_ablation_leaves_out_one_term_and_keeps_the_others(omitted):
    network, batch = worked_case()
    batch["answer"] = tensor([0, 0, 0])
    expected = network.losses(batch, "both")
    del expected[omitted]
    assert_close(worked_case(omit_losses=omitted)[0].losses(batch, "both"), expected)


def test_equations_8_and_9_ask_about_answer_words_with_the_question_on_the_causal_objects():
    network, batch = worked_case()
    batch["text"] = batch["text"].clone().index_fill(2, tensor([0]), 10)
    network.losses(batch, "textual")
    query, states, real = network.textual.inputs
    assert query[:, 0].tolist() == [10 * 3, 10 * 1, 10 * 1]  # the last video has no objects
    assert_close(states, batch["text"])
    assert real[0].tolist() == [[0, 1, 1, 0], [0, 1, 0, 0], [0, 1, 1, 1]]


def test_equation_2_scores_without_objects():
    network, batch = worked_case()
    plain = {name: rows for name, rows in batch.items() if not name.startswith("objects")}
    assert_close(network.eval()(plain), tensor([[1.0], [2], [1]]) * tensor(SUMS))


def test_equations_3_to_6_object_by_object():
    batch = TINY.batch()
    network = tiny_network("mcr+hga", batch)
    network.losses(batch, "visual")  # moves the running statistics
    visual, question = network.eval().visual, torch.randn(6, 16)
    detector, objects = visual.interactions, objects_of(batch)
    margins = visual(objects, question).margin

    def mlp(layer, x):
        norm = layer.norm
        centred = layer.linear.weight @ x - norm.running_mean
        return (centred / (norm.running_var + 1e-5).sqrt() * norm.weight + norm.bias).relu()

    for video, (features, boxes, categories, mask) in enumerate(zip(*objects, strict=True)):
        tokens = {}
        for n, c in mask.nonzero().tolist():
            category = mlp(detector.category, torch.eye(len(LABELS) + 1)[categories[n]])
            tokens[n, c] = mlp(
                detector.joint, torch.cat([mlp(detector.box, boxes[n, c]), category])
            )
        theta, phi, g = detector.non_local.project(torch.stack([*tokens.values()])).chunk(3, 1)
        added = detector.non_local.out((theta @ phi.T / math.sqrt(8)).softmax(1) @ g)
        related = {key: tokens[key] + row for key, row in zip(tokens, added, strict=True)}
        for_causal, against = mlp(visual.indicator.query, question[video]).chunk(2)
        for n in {n for n, _ in tokens}:
            steps = [
                mlp(visual.embed, x) * seen for x, seen in zip(features[n], mask[n], strict=True)
            ]
            history = visual.lstm.rnn(torch.stack(steps))[0][-1]
            place = torch.stack([row for (m, _), row in related.items() if m == n]).mean(0)
            key = mlp(visual.indicator.item, torch.cat([history, place]))
            assert_close(margins[video, n], key @ (for_causal - against) / math.sqrt(16))


def test_the_gumbel_choice_is_hard_has_the_right_odds_and_passes_a_gradient():
    logits = tensor([[math.log(3), 0], [0, math.log(4)], [20, 0], [20, 0]], requires_grad=True)
    real = tensor([True, True, True, False]).expand(5000, 4)
    chosen = select(logits.expand(5000, 4, 2), real, temperature=1).chosen
    assert set(chosen.unique().tolist()) == {0, 1}
    assert chosen.mean(0).tolist() == pytest.approx([3 / 4, 1 / 5, 1, 0], abs=0.02)
    chosen.sum().backward()
    assert logits.grad[0, 0] > 0 > logits.grad[0, 1]
    assert not logits.grad[3].any()


def test_an_empty_choice_takes_the_best_real_item():
    logits = tensor([[-30.0, 0], [-20, 0], [9, 0]]).expand(2, 3, 2)
    real = tensor([[True, True, False], [False, False, False]])
    for temperature in (1, None):
        assert select(logits, real, temperature).chosen.tolist() == [[0, 1, 0], [0, 0, 0]]


def test_a_partner_is_any_eligible_question_on_another_video():
    media, eligible = tensor([5, 5, 6, 7, 8]), tensor([True, True, True, True, False])
    partners = torch.stack([draw_partners(media, eligible)[0] for _ in range(60)]).T
    expected = [{2, 3}, {2, 3}, {0, 1, 3}, {0, 1, 2}, {0, 1, 2, 3}]
    assert [set(row) for row in partners.tolist()] == expected
    assert not draw_partners(tensor([5, 5]), eligible[:2])[1].any()


def test_a_hard_negative_gets_the_three_strongest_keywords_at_either_end():
    rows = 100
    chosen = tensor([0.0, 1, 1, 0, 1, 1]).expand(rows, 5, 6)
    margins = tensor([9.0, 3, 1, 9, 2, 4]).expand(rows, 5, 6)
    scores, spans = tensor([0.0, 1, 0, 0, 9]).expand(rows, 5), tensor([1, 6]).expand(rows, 5, 2)
    valid = tensor([True, True, True, True, False]).repeat(rows, 1)
    valid[0, 2:] = False  # which leaves no candidate to alter
    plan = plan_insertion(
        Selection(chosen, margins), scores, spans, valid, torch.zeros(rows).long()
    )
    assert plan.length.tolist() == [0] + [3] * (rows - 1)
    assert set(plan.source.tolist()) == {1}
    assert plan.tokens.unique(dim=0).tolist() == [[1, 4, 5]]
    places = zip(plan.target[1:].tolist(), plan.position[1:].tolist(), strict=True)
    assert set(places) == {(2, 1), (2, 6), (3, 1), (3, 6)}


@pytest.mark.parametrize(("position", "spliced"), [(1, [5, 2, 4, 6, 7]), (2, [5, 6, 2, 4, 7])])
def test_insertion_moves_vectors_lengths_and_links(position, spliced):
    vectors = tensor([[1.0, 2, 3, 4], [5, 6, 7, 0]])[None, :, :, None]
    words = Words(vectors, tensor([[4, 3]]), vectors * vectors.mT)
    plan = Insertion(*map(tensor, ([0], [[1, 3, 3]], [2], [1], [position])))
    result = insert(words, plan)
    assert result.lengths.tolist() == [[4, 5]]
    assert result.vectors[result.mask].flatten().tolist() == [1, 2, 3, 4, *spliced]
    assert_close(result.links[0, 0, :4, :4], words.links[0, 0])
    links = [[a * b if min(a, b) >= 5 else a == b for b in spliced] for a in spliced]
    assert result.links[0, 1, :5, :5].tolist() == links


@pytest.mark.parametrize(
    ("settings", "epochs"),
    [
        ({}, "b" * 8),
        ({"alternate": True}, "vvvtvvvt"),
        ({"k1": 1, "k2": 3}, "vtttvttt"),
        ({"k1": 0}, "t" * 8),
        ({"k2": 0}, "v" * 8),
    ],
)
def test_the_schedule_and_the_ablations(settings, epochs):
    network = tiny_network("mcr+hga", TINY.batch(), **settings)
    assert "".join(network.phase(epoch)[0] for epoch in range(8)) == epochs
    assert (network.visual is not None, network.textual is not None) == (
        epochs != "t" * 8,
        epochs != "v" * 8,
    )


def test_mcr_needs_a_module():
    with pytest.raises(UsageError, match="Raise k1 or k2"):
        tiny_network("mcr+hga", TINY.batch(), k1=0, k2=0)


@pytest.mark.parametrize("phase", ["visual", "textual"])
def test_only_the_original_pass_reaches_the_running_statistics(phase):
    batch = TINY.batch()
    alone, wrapped = tiny_network("b2a", batch), tiny_network("mcr+b2a", batch)
    alone(batch)
    wrapped.losses(batch, phase)
    assert alone.backbone.head.norm.running_mean.any()
    assert_close(wrapped.backbone.state_dict(), alone.backbone.state_dict())


def test_a_batch_without_any_detection_has_only_the_original_loss():
    batch = TINY.batch()
    batch |= {name: torch.zeros_like(rows) for name, rows in batch.items() if "objects" in name}
    network = tiny_network("mcr+b2a", batch)
    losses = network.losses(batch, "visual")
    sum(losses.values()).backward()
    assert [name for name, loss in losses.items() if loss != 0] == ["answer"]
    assert all(p.grad is None or p.grad.isfinite().all() for p in network.parameters())


def test_keywords_are_character_ranges_in_each_choice():
    question = Question("q", "", "why", ("v",), ("sand castles", "to rest"))
    offsets = [tensor([[0, 3], [4, 8], [9, 15], [15, 16]]), tensor([[0, 3], [4, 6], [7, 11]])]
    chosen = tensor([[[0, 0, 1, 1], [0, 1, 1, 0]]])
    found = describe_keywords(Selection(chosen, chosen), question, offsets)
    assert found == {"keywords": [[[5, 12]], [[0, 2], [3, 7]]]}
    undecided = describe_keywords(Selection(chosen, chosen * 0.3), question, offsets)
    assert undecided == {"keywords": [[], []]}


def test_an_object_that_the_indicator_is_unsure_of_is_undecided():
    margins = tensor([[0.9, 0.57, 0.46, 0.1]]).logit()
    stored = {"categories": torch.zeros(4).long(), "mask": torch.ones(4, 1)}
    objects = describe_objects(Selection((margins > 0).float(), margins), stored, ["cup"])
    assert [entry["causal"] for entry in objects] == [True, None, None, False]


def test_igv_s_three_passes():
    network, batch = worked_case(IGV)
    batch = {name: rows[:2] for name, rows in batch.items()}
    batch |= {
        "motion": tensor([[1.0, 2], [4, 8]])[..., None],
        "appearance": torch.zeros(2, 2, 1, 1),
    }
    network.ground = Fixed([[1, 0], [1, 1]]).forward

    def kl(target_video, video):
        target, found = (functional.softmax(v * tensor(SUMS), 0) for v in (target_video, video))
        return (target * (target / found).log()).sum().item()

    assert values(network.losses(batch, None)) == {
        "answer": (xe(1, 0) + xe(4 + 8, 0)) / 2,
        "dropped_clips": kl(0, 2),  # the second video has none
        "refilled_clips": (kl(1, 1 + 8) + 0) / 2,
    }
    assert_close(network.eval()(batch), tensor([[1.0], [12]]) * tensor(SUMS))
