"""MCR's visual causal module (section 3.2 of the paper): which objects a question depends on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reelcache.features.common.rows import Row
from reelcache.train.interface import Batch
from reelcache.train.videoqa.backbone import ClipFeatures, Sizes
from reelcache.train.videoqa.layers.basic import MLP, masked_softmax
from reelcache.train.videoqa.layers.padding import on_real
from reelcache.train.videoqa.layers.recurrent import Recurrent
from reelcache.train.videoqa.methods.selection import Indicator, Selection


class ObjectFeatures(NamedTuple):
    features: Tensor  # (B, N, C, D): appearance, then motion; zeros where absent
    boxes: Tensor  # (B, N, C, 4)
    categories: Tensor  # (B, N)
    mask: Tensor  # (B, N, C)

    @property
    def real(self) -> Tensor:
        return self.mask.any(-1)


def objects_of(batch: Batch) -> ObjectFeatures:
    features_BNCD = torch.cat([batch["objects"], batch["objects.motion"]], -1)
    mask_BNC = batch["objects.mask"].bool()
    return ObjectFeatures(
        features_BNCD, batch["objects.boxes"], batch["objects.categories"], mask_BNC
    )


class ObjectSet(NamedTuple):
    """Some of each video's objects, as the sums that their mean needs."""

    sums: Tensor  # (B, C, D)
    counts: Tensor  # (B, C, 1), of those present in the clip

    @property
    def nonempty(self) -> Tensor:
        return self.counts.sum((1, 2)) > 0

    def union(self, other: "ObjectSet", rows_B: Tensor, found_B: Tensor) -> "ObjectSet":
        """Eq. 7: with the objects of row `rows_B` of `other`, where `found_B`.

        Those get no gradient, or the indicator would learn to hold confounders back from mixing.
        """
        sums, counts = (part.detach()[rows_B] * found_B[:, None, None] for part in other)
        return ObjectSet(self.sums + sums, self.counts + counts)

    def mean(self, sizes: Sizes) -> ClipFeatures:
        """In the place of a video's own features, with a clip's vector for each of its frames."""
        mean_BCD = self.sums / self.counts.clamp(min=1)
        appearance_BCD, motion_BCD = mean_BCD.split([sizes.appearance, sizes.motion], -1)
        return ClipFeatures(appearance_BCD[:, :, None].expand(-1, -1, sizes.frames, -1), motion_BCD)


def divide(objects: ObjectFeatures, chosen_BN: Tensor) -> tuple[ObjectSet, ObjectSet]:
    """Eq. 6: the causal objects, and the others."""
    sides_B2N = torch.stack([chosen_BN, 1 - chosen_BN], 1)
    sums_B2CD = torch.einsum("bsn,bncd->bscd", sides_B2N, objects.features)
    counts_B2C1 = (sides_B2N[..., None] * objects.mask[:, None]).sum(2)[..., None]
    causal, others = map(ObjectSet, sums_B2CD.unbind(1), counts_B2C1.unbind(1))
    return causal, others


class NonLocal(nn.Module):
    """An embedded-Gaussian non-local block (Wang et al., CVPR 2018) over the real tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * (width // 2), bias=False)  # θ, φ and g
        self.out = nn.Linear(width // 2, width, bias=False)

    def forward(self, tokens_BRW: Tensor, real_BR: Tensor) -> Tensor:
        projected = on_real(lambda rows, _: self.project(rows), tokens_BRW, real_BR)
        queries, keys, values = projected.chunk(3, -1)
        match_BRR = queries @ keys.mT * keys.shape[-1] ** -0.5
        read = masked_softmax(match_BRR, real_BR[:, None], -1) @ values
        return tokens_BRW + on_real(lambda rows, _: self.out(rows), read, real_BR)


class InteractionDetector(nn.Module):
    """Eq. 4: where each object is, what it is, and how it relates to the others over time."""

    def __init__(self, categories: int, width: int) -> None:
        super().__init__()
        self.categories = categories
        self.box = MLP(4, width)
        self.category = MLP(categories, width)
        self.joint = MLP(2 * width, width)
        self.non_local = NonLocal(width)

    def forward(self, objects: ObjectFeatures) -> Tensor:
        mask_BNC = objects.mask
        known_BN = objects.categories.clamp(0, self.categories - 1)
        numbers = torch.arange(self.categories, device=known_BN.device)
        category_BNW = self.category((known_BN[..., None] == numbers).float(), objects.real)
        box_BNCW = self.box(objects.boxes, mask_BNC)
        joined = torch.cat([box_BNCW, category_BNW[:, :, None].expand_as(box_BNCW)], -1)
        tokens_BRW = self.non_local(self.joint(joined, mask_BNC).flatten(1, 2), mask_BNC.flatten(1))
        sums_BNW: Tensor = tokens_BRW.view_as(box_BNCW).sum(2)
        return sums_BNW / mask_BNC.sum(2, keepdim=True).clamp(min=1)


class VisualModule(nn.Module):
    def __init__(
        self, sizes: Sizes, categories: int, question_width: int, width: int, temperature: float
    ) -> None:
        super().__init__()
        self.embed = MLP(sizes.appearance + sizes.motion, width)
        self.lstm = Recurrent("lstm", width, width)
        self.interactions = InteractionDetector(categories, width)
        self.indicator = Indicator(question_width, 2 * width, width, temperature)

    def forward(self, objects: ObjectFeatures, question_BD: Tensor) -> Selection:
        steps_BNCW = self.embed(objects.features, objects.mask)
        histories_BNW = on_real(lambda steps, _: self.lstm(steps)[:, -1], steps_BNCW, objects.real)
        described_BND = torch.cat([histories_BNW, self.interactions(objects)], -1)  # Eq. 3 and 4
        selection: Selection = self.indicator(question_BD, described_BND, objects.real)
        return selection


def describe_objects(
    selection: Selection, stored: Row, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """One entry for each object in the video. `slot` is its row in the objects stage."""
    decided, probabilities = selection.decided[0].tolist(), selection.margin[0].sigmoid().tolist()
    return [
        {
            "slot": slot,
            "label": labels[category] if 0 <= category < len(labels) else f"category {category}",
            "causal": probabilities[slot] > 0.5 if decided[slot] else None,
            "probability": round(probabilities[slot], 4),
        }
        for slot, category in enumerate(stored["categories"].tolist())
        if stored["mask"][slot].any()
    ]
