"""`lm` on two objects: it reads the question once with each one's evidence."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Batch, Input, Shapes
from reelcache.train.lm import inputs, pretrained
from reelcache.train.lm.pretrained import DEFAULTS, LanguageSettings
from reelcache.train.lm.reader import EvidenceReader, Match
from reelcache.train.pacs.scorers import Scorer, Setup
from reelcache.train.videoqa.layers.basic import normalise

# What `inputs`, and CF-PACR's visual branch, withhold. Any other stage counts as video.
_MODALITIES = {"image": "image", "audio": "audio"}


class PairLM(Scorer):
    settings_mixin: ClassVar = LanguageSettings

    @classmethod
    def derived_settings(cls, settings: Any, questions: int) -> dict[str, Any]:
        return DEFAULTS | pretrained.derived_settings(settings, questions)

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
        words = inputs.word_inputs(settings) if "question" in setup.modalities else {}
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
