"""Any text model of transformers, such as BERT, and the text towers of CLIP and its kin."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from reelcache.extract.extractor import Deferred, Pretrained, Sample
from reelcache.extract.extractors.text.tokens import Tokenizing
from reelcache.extract.items import Computed
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Failure
from reelcache.features.weights.conventions import (
    Prefix,
    declared_pooling,
    text_pooling,
    text_prefix,
)
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import (
    TUNING_FILE,
    fetch_prompts,
    locate_text_model,
)

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime
    from reelcache.extract.extractors.text.networks import TextTower


class _Encoder(NamedTuple):
    run: "Runner"
    tokenize: Tokenizing
    max_tokens: int


class TextEncoder(Pretrained):
    """A text encoder or decoder of transformers, which gives a vector for each token."""

    stored_as: ClassVar = "text"
    reads: ClassVar = "text"
    added_later: ClassVar = {"pooling": None, "prefix": ""}

    pooling: Literal["first", "mean", "last"] | None = None
    """Which vector stands for a whole text; by default the model's own choice."""
    prefix: Prefix | None = None
    """What goes before each text, as in `query:`, or `none`; by default the model's own."""

    def locate(self, library: Library) -> Weights:
        weights = locate_text_model(library, self.model, self.weights)
        if str(weights.json("config.json").get("model_type")).startswith("siglip"):
            raise UsageError(
                f"{library.stage}: SigLIP's text tower gives one vector for a whole, padded text, "
                f"and none for its words. Add --set {library.stage}.extractor=clip_text "
                f"--set {library.stage}.model={self.model}, or choose a text model."
            )
        if weights.may_lack_files and not (self.pooling or declared_pooling(weights.json)):
            raise UsageError(
                f"{library.stage}: the hub cannot be reached, and the cached files of {self.model} "
                "do not say how it pools a text. Run `reelcache fetch-weights` once with a "
                f"network. If it declares no pooling, as BERT does not, give --set "
                f"{library.stage}.weights={weights.folder} instead."
            )
        if self.prefix is None:
            fetch_prompts(library, weights)
        return weights

    def for_weights(self, weights: Weights) -> Self:
        if self.prefix is not None:
            return self
        return self.model_copy(update={"prefix": text_prefix(weights, self.model)})

    def describe(self, weights: Weights) -> dict[str, Any]:
        tuning = weights.json(TUNING_FILE)
        info = {"pooling": self.pooling or text_pooling(weights.json)}
        if self.prefix and self.prefix == text_prefix(weights, self.model):
            info["own_prefix"] = self.prefix
        return info | ({"tuned_on": tuning} if tuning else {})

    def load(self, weights: Weights, runtime: "Runtime") -> _Encoder:
        from reelcache.extract.extractors.text.networks import build_text_network

        is_said = self.pooling or declared_pooling(weights.json)
        inferred = None if is_said else text_pooling(weights.json)
        network, tokenize, max_tokens = build_text_network(
            weights, runtime.device, inferred, self.prefix or ""
        )
        return _Encoder(runtime.place(network, (64, 1024)), tokenize, max_tokens)

    def extract(self, model: _Encoder, samples: Sequence[Sample]) -> list[Computed]:
        results: dict[int, Computed] = {}
        fitting = []
        for group in model.tokenize([sample.text for sample in samples]):
            if failure := misfit(self.model, group.inputs_N2L.shape[2], model.max_tokens):
                results |= dict.fromkeys(group.texts_N, failure)
            else:
                fitting.append(group)
        encoded = model.run.on_device([group.inputs_N2L for group in fitting])
        for group, outputs in zip(fitting, encoded, strict=True):
            columns = outputs["features"].unbind(), group.inputs_N2L[:, 0], *group[2:]
            for index, features, ids, offsets, spans in zip(group.texts_N, *columns, strict=True):
                results[index] = {
                    "features": features,
                    "tokens": ids,
                    "offsets": offsets,
                    "spans": spans,
                }
        return [results[index] for index in range(len(samples))]


def misfit(model: str, tokens: int, max_tokens: int) -> Failure | None:
    """A text is never cut."""
    if 0 < tokens <= max_tokens:
        return None
    return Failure(f"it has {tokens:,} tokens, and {model} takes 1 to {max_tokens:,}")


class _Tower(NamedTuple):
    run: "Runner"
    tower: "TextTower"


class ClipText(Pretrained):
    """The text tower of CLIP, SigLIP or a similar model, which gives one vector a text."""

    stored_as: ClassVar = "clip_text"
    reads: ClassVar = "text"

    def locate(self, library: Library) -> Weights:
        return locate_text_model(library, self.model, self.weights)

    def load(self, weights: Weights, runtime: "Runtime") -> _Tower:
        from reelcache.extract.extractors.text.networks import build_text_tower

        tower = build_text_tower(weights, runtime.device)
        return _Tower(runtime.place(tower, (64, 1024)), tower)

    def extract(self, model: _Tower, samples: Sequence[Sample]) -> Deferred:
        # CLIP pools at the first end of a sentence, so a pair would be cut.
        ids = model.tower.tokenize([sample.text.joined for sample in samples])
        failures = [misfit(self.model, len(each), model.tower.max_tokens) for each in ids]
        stacks = [each[None][: not failure] for each, failure in zip(ids, failures, strict=True)]
        encoded = model.run.start(stacks)
        return Deferred(
            lambda: [
                failure or {name: stacked[0] for name, stacked in outputs.items()}
                for failure, outputs in zip(failures, encoded(), strict=True)
            ]
        )
