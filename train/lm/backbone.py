"""`lm` on one video: multiple choice, open answers and classes, alone or behind MCR or IGV."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from reelcache.features.annotations import Kind, Question
from reelcache.features.common.rows import Array
from reelcache.train.interface import Batch, Input, Rows, Stages
from reelcache.train.lm import inputs, pretrained
from reelcache.train.lm.pretrained import DEFAULTS, LanguageSettings
from reelcache.train.lm.reader import Evidence, EvidenceReader, Match, MeanStates
from reelcache.train.videoqa.backbone import ClipFeatures, Encoding, RawTextBackbone, Sizes, Words
from reelcache.train.videoqa.layers.basic import normalise
from reelcache.train.videoqa.settings import VideoQASettings

_CLIP_STAGES = ("appearance", "motion")  # what the methods alter


class LMSettings(VideoQASettings, LanguageSettings):
    contrast: NonNegativeFloat = 0.5  # see `Match.contrast`; with 0 no candidate is read apart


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
        return pretrained.derived_settings(settings, len(training))

    @classmethod
    def inputs(
        cls, settings: LMSettings, stages: Stages, has_text: bool, has_clips: bool
    ) -> Mapping[str, Input]:
        names = inputs.evidence_stages(settings, stages)
        own = [name for name in names if not (has_clips and name in _CLIP_STAGES)]
        words = inputs.word_inputs(settings) if has_text else {}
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
