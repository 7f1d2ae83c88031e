"""The multiple-choice models' parts, on cases worked out by hand."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from reelcache.features.annotations import Text
from reelcache.features.tasks.interface import Task
from reelcache.train.videoqa.answerer import WordEmbedding, dependency_links, hinges, question_alone
from reelcache.train.videoqa.backbone import Words
from reelcache.train.videoqa.backbones.hcrn import RelationUnit
from reelcache.train.videoqa.backbones.hga import signed_root
from reelcache.train.videoqa.inputs import heads_of_tokens, tags_of_tokens
from reelcache.train.videoqa.layers.basic import MaskedBatchNorm
from reelcache.train.videoqa.methods.common import distance_from_neutral, divergence
from reelcache.train.videoqa.settings import VideoQASettings
from tests.train.choices import tag_names

VALID = tensor([[True, True, True, False]])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_signed_root_is_exact_and_its_slope_bounded():
    values = tensor([-4, -1e-6, 0, 1e-6, 9], requires_grad=True)
    roots = signed_root(values)
    assert roots.tolist() == pytest.approx([-2, -1e-3, 0, 1e-3, 3], rel=1e-5)
    [slopes] = torch.autograd.grad(roots.sum(), values)
    assert slopes.tolist() == pytest.approx([1 / 4, 1.96, 1.96, 1.96, 1 / 6], rel=0.03)


def test_batch_norm_sees_only_real_rows():
    rows, real = torch.randn(7, 3), tensor([1, 1, 0, 1, 0, 1, 1], dtype=torch.bool)
    ours, stock = MaskedBatchNorm(3), torch.nn.BatchNorm1d(3)
    assert_close(ours(rows, real)[real], stock(rows[real]))
    assert_close((ours.running_mean, ours.running_var), (stock.running_mean, stock.running_var))


def test_batch_norm_falls_back_on_running_statistics_for_a_lone_row():
    norm = MaskedBatchNorm(1, by_position=True)
    rows, real = tensor([[[1.0], [5]], [[3], [7]]]), tensor([[True, True], [True, False]])
    assert norm(rows, real)[real][:, 0].tolist() == pytest.approx([-1, 5, 1], abs=1e-3)
    assert norm.running_mean.item() == pytest.approx(0.2)


def test_losses_leave_out_padding():
    scores, answer = tensor([[0, math.log(2), math.log(5), 99]]), tensor([1])
    assert Task().loss(scores, VALID, answer).item() == pytest.approx(math.log(4))
    total, count = hinges(tensor([[0.5, 2, 3, 99]]), VALID, answer)
    assert (total.item(), count.item()) == (0 + 2, 2)
    expected = sum(math.log((1 / 3) / p) / 3 for p in (1 / 8, 2 / 8, 5 / 8))
    assert divergence(scores, VALID, torch.zeros(1, 4)).item() == pytest.approx(expected)


def test_avg_is_the_original_pass_s_mean_and_is_held_fixed():
    original = tensor([[1.0, 2, 6, 99]], requires_grad=True)
    loss = distance_from_neutral(tensor([[3.0, 4, 0, 99]]), VALID, original)
    assert loss.item() == pytest.approx((0 + 1 + 9) / 3)
    assert not loss.requires_grad


def test_subsets_are_distinct_uniform_and_of_every_size():
    members, shares = RelationUnit(items=5, width=2, subsets=6, groups=300).draw()
    for size, of_size, shares_of_size in zip((4, 3, 2), members, shares, strict=True):
        counts = dict.fromkeys(itertools.combinations(range(5), size), 0)
        for group, share in zip(of_size, shares_of_size, strict=True):
            subsets = [tuple(row.nonzero()[:, 0].tolist()) for row in group[share > 0]]
            assert len(set(subsets)) == len(subsets) == min(6, len(counts))
            for subset in subsets:
                counts[subset] += 1
        assert max(counts.values()) < 1.3 * min(counts.values())
    assert_close(members.sum(-1), torch.ones(3, 300, 6))
    assert_close(shares.sum(-1), torch.ones(3, 300))


def test_tokens_are_linked_as_their_words_are():
    # "[CLS] dogs bark ##ed loudly", where barked is the root and the head of both other words
    offsets = np.array([[0, 0], [0, 4], [5, 9], [9, 11], [12, 18]])
    edges = np.array([[0, 4, 5, 11], [5, 11, 5, 11], [12, 18, 5, 11]])
    heads = tensor(heads_of_tokens(Text("", ""), offsets, edges)).long()
    assert dependency_links(heads[None, None])[0, 0].tolist() == [
        [1, 0, 0, 0, 0],
        [0, 1, 1, 1, 0],
        [0, 1, 1, 1, 1],
        [0, 1, 1, 1, 1],
        [0, 0, 1, 1, 1],
    ]


def test_a_tag_s_vector_reaches_its_tokens_and_an_unknown_tag_gets_none():
    text = Text("", "is [cup_1] by", "[dog_1]")
    offsets = np.array([[0, 0], [0, 2], [3, 4], [4, 9], [9, 10], [11, 13], [14, 21]])
    mentions = tags_of_tokens(text, offsets, tag_names("cup_10", "cup_1"))
    assert mentions.tolist() == [0, 0, 2, 2, 2, 0, -1]

    embedding = WordEmbedding({"text": (1,), "tags": (1,)}, VideoQASettings(word_width=1))
    embedding.load_state_dict(
        {
            "project.weight": tensor([[1.0]]),
            "project.bias": tensor([0.0]),
            "project_tags.weight": tensor([[10.0]]),
        }
    )
    batch = {"text": torch.ones(1, 1, 7, 1), "text.lengths": tensor([[7]])}
    batch |= {"tags": tensor([[[3.0], [4]]]), "mentions": tensor(mentions).long()[None, None]}
    assert embedding(batch).vectors.flatten().tolist() == [1, 1, 41, 41, 41, 1, 1]


def test_only_the_commonest_training_words_are_tuned():
    embedding = WordEmbedding({"text": (1,), "tokens": ()}, VideoQASettings(trainable_words=2))
    batch = {"text": torch.ones(1, 1, 8, 1), "text.lengths": tensor([[5]]), "valid": VALID[:, :1]}
    batch["tokens"] = tensor([[[900, 7, 900, 5, 7, 0, 0, 0]]])
    embedding.tuning.observe(batch)
    embedding.tuning.settle()
    embedding.tuning.changes.data[:, 0] = tensor([10.0, 20])
    assert embedding(batch).vectors.flatten()[:5].tolist() == [21, 11, 21, 1, 11]


def test_the_question_alone_is_the_mean_of_the_candidates_question_tokens():
    vectors = tensor([[1.0, 2, 9, 9], [3, 6, 9, 9], [50, 50, 9, 9]])[None, :, :, None]
    words, batch = Words(vectors, tensor([[4, 4, 4]])), {"valid": tensor([[True, True, False]])}
    question = question_alone(words, batch | {"spans": tensor([[0, 2], [2, 4]]).expand(1, 3, 2, 2)})
    assert question.vectors[question.mask].flatten().tolist() == [2, 4]
    assert question_alone(words, batch).lengths.item() == 3
