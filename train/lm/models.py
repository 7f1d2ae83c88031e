"""`lm` as a backbone for one video, and as a scorer that reads the question with each of two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.train.interface import Batch, Input, Rows, Shapes, Stages
from reelcache.train.lm import inputs, pretrained
from reelcache.train.lm.pretrained import DEFAULTS, LanguageSettings
from reelcache.train.lm.reader import Evidence, EvidenceReader, Match, MeanStates
from reelcache.train.pacs.scorers import Scorer, Setup
from reelcache.train.videoqa.backbone import ClipFeatures, Encoding, RawTextBackbone, Sizes, Words
from reelcache.train.videoqa.layers.basic import normalise
from reelcache.train.videoqa.settings import VideoQASettings

_CLIP_STAGES = ("appearance", "motion")  # what the methods alter


class LMSettings(VideoQASettings, LanguageSettings):
    contrast: NonNegativeFloat = 0.5
    """The weight of a second loss, which picks the answer among all of a batch's candidates."""


@dataclass(frozen=True)
class Unread(Encoding):
    """The model reads text and video together, so a text stays its word vectors until then."""

    words: Words
    apart: Tensor | None  # (B, K, W), of candidates


class LM(RawTextBackbone[Evidence, Unread]):
    settings_type = LMSettings

    @classmethod
    def defaults(cls, kind: Kind, method: str | None) -> dict[str, Any]:
        return DEFAULTS | {"dropout_scale": 0}

    @classmethod
    def derived_settings(
        cls, settings: LMSettings, kind: Kind, training: Sequence[Question], stages: Stages
    ) -> dict[str, Any]:
        return pretrained.derived_settings(settings, len(training), settings.batch_size)

    @classmethod
    def inputs(
        cls, settings: LMSettings, stages: Stages, has_text: bool, has_clips: bool
    ) -> Mapping[str, Input]:
        names = inputs.evidence_stages(settings, stages)
        own = [name for name in names if not (has_clips and name in _CLIP_STAGES)]
        words = inputs.word_inputs(settings, stages) if has_text else {}
        return words | inputs.evidence_inputs(settings, stages, own)

    @classmethod
    def batch_lengths(cls, questions: Sequence[Question]) -> Array:
        return inputs.text_lengths(questions)

    def __init__(self, sizes: Sizes, settings: LMSettings) -> None:
        super().__init__(sizes, settings)
        evidence = {n: shape for n, shape in sizes.shapes.items() if "/" in n or n in _CLIP_STAGES}
        self.reader, self._evidence = EvidenceReader(settings, evidence), evidence
        self.match, self._contrast = Match(self.reader), settings.contrast
        self.word_width = self.reader.word_width

    def words(self, batch: Batch) -> Words:
        return self.reader.words(batch, len(batch["valid"]))

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        """Captions and sound may be absent, and may be all that is read."""
        if not self._evidence or self._evidence.keys() & _CLIP_STAGES:
            return {}
        lengths_SB = torch.stack([batch[f"{name}.lengths"] for name in self._evidence])
        return {"without_evidence": lengths_SB.sum(0) == 0}

    def offsets(self, question: Question, rows: Rows) -> list[Array]:
        return list(map(inputs.tokens_for(self.reader.settings).offsets, question.texts))

    def encode_video(self, clips: ClipFeatures) -> Evidence:
        altered = {"appearance": clips.appearance, "motion": clips.motion}
        return self.reader.evidence({**clips.others, **altered}, len(clips.motion))

    def encode_text(self, words: Words) -> Unread:
        vectors_BKLW = normalise(words.vectors) * words.mask[..., None]
        means_BKW = vectors_BKLW.sum(2) / words.lengths[..., None]
        is_needed = self._contrast and words.lengths.shape[1] > 1
        apart_BKW = self.reader.apart(words) if is_needed else None
        return Unread(vectors_BKLW, means_BKW, words.lengths, words, apart_BKW)

    def fuse(self, video: Evidence, text: Unread) -> Tensor:
        views_BKVW: Tensor = self.reader(video, text.words).views
        return normalise(views_BKVW).flatten(2).expand(*text.lengths.shape, -1)

    def score(self, video: Evidence, candidates: Unread, question: Unread, valid: Tensor) -> Tensor:
        return self._scores(self.reader(video, candidates.words), candidates)

    def score_with_losses(
        self, video: Evidence, candidates: Unread, question: Unread, batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        reading, losses = self.reader(video, candidates.words), {}
        if candidates.apart is not None:
            loss = self.match.contrast(
                candidates.apart, reading.views, batch["valid"], batch["answer"]
            )
            losses["contrast"] = self._contrast * loss
        return self._scores(reading, candidates), losses

    def _scores(self, reading: MeanStates, candidates: Unread) -> Tensor:
        apart_BKW = reading.candidates if candidates.apart is None else candidates.apart
        scores_BK: Tensor = self.match(reading.candidates, apart_BKW, reading.views)
        return scores_BK


# What `inputs`, and CF-PACR's visual branch, withhold. Any other stage counts as video.
_MODALITIES = {"image": "image", "audio": "audio"}


class PairLM(Scorer):
    settings_mixin: ClassVar = LanguageSettings

    @classmethod
    def derived_settings(cls, settings: Any, questions: int) -> dict[str, Any]:
        return DEFAULTS | pretrained.derived_settings(settings, questions, settings.batch_size)

    @classmethod
    def inputs(cls, setup: Setup) -> Mapping[str, Input]:
        settings: Any = setup.settings
        stages = inputs.evidence_stages(settings, setup.stages)
        names = [name for name in stages if _MODALITIES.get(name, "video") in setup.modalities]
        if not names:
            raise UsageError(
                f"lm would get nothing to tell the objects apart: its evidence is "
                f"{','.join(stages) or 'none'}, and it may read {','.join(setup.modalities)}."
            )
        is_asked = "question" in setup.modalities
        words = inputs.word_inputs(settings, setup.stages) if is_asked else {}
        return words | inputs.evidence_inputs(settings, setup.stages, names)

    def __init__(self, setup: Setup, shapes: Shapes) -> None:
        super().__init__(setup, shapes)
        settings: Any = setup.settings
        self.reader = EvidenceReader(
            settings, {n: shape for n, shape in shapes.items() if "/" in n}
        )
        for layer in self.reader.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0
        self.classes, width = setup.classes, self.reader.views * self.reader.width
        self.head = nn.Linear(width, self.classes) if self.classes else Match(self.reader)

    def forward(self, batch: Batch) -> Tensor:
        objects = 1 if self.classes else 2  # a class is the first object's
        rows = len(batch["media"]) * objects
        seen = {name: t[:, :objects].flatten(0, 1) for name, t in batch.items() if "/" in name}
        texts = ("words", "words.lengths", "spans") if "words" in batch else ()
        asked = {name: batch[name].repeat_interleave(objects, 0)[:, None] for name in texts}
        reading = self.reader(self.reader.evidence(seen, rows), self.reader.words(asked, rows))
        views_R1VW = reading.views
        if self.classes:
            scores_BK: Tensor = self.head(normalise(views_R1VW).flatten(1))
            return scores_BK
        asked_R1W = views_R1VW[:, :, 0]
        scores_B2: Tensor = self.head(asked_R1W, asked_R1W, views_R1VW).view(-1, 2)
        return scores_B2 - scores_B2.mean(1, keepdim=True)  # an offset would saturate CF-PACR
