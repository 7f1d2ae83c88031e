"""The text tower of CLIP, SigLIP and their kin: a text's vector before and after its projection."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.extractors.text.encoder import misfit
from reelcache.extract.items import Result
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.text_models import locate_text_model

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime
    from reelcache.extract.extractors.text.tower_network import TextTower


class _Model(NamedTuple):
    run: "Runner"
    tower: "TextTower"


class ClipText(Pretrained):
    stored_as: ClassVar = "clip_text"
    reads: ClassVar = "text"

    def locate(self, library: Library) -> Weights:
        return locate_text_model(library, self.model, self.weights)

    def load(self, weights: Weights, runtime: "Runtime") -> _Model:
        from reelcache.extract.extractors.text.tower_network import build_text_tower

        tower = build_text_tower(weights, runtime.device)
        return _Model(runtime.place(tower, (64, 1024)), tower)

    def extract(self, model: _Model, samples: Sequence[Sample]) -> Iterator[Result]:
        # CLIP pools at the first end of a sentence, so a pair would be cut.
        ids = model.tower.tokenize([sample.text.joined for sample in samples])
        failures = [misfit(self.model, len(each), model.tower.most_tokens) for each in ids]
        stacks = [each[None][: not failure] for each, failure in zip(ids, failures, strict=True)]
        for failure, outputs in zip(failures, model.run(stacks), strict=True):
            yield failure or {name: stacked[0] for name, stacked in outputs.items()}
