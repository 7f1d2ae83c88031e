"""Any text model of transformers, such as BERT, ModernBERT or Qwen: one vector for each token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.extractors.text.tokens import Tokenizing
from reelcache.extract.items import Computed
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Failure
from reelcache.features.weights.conventions import declared_pooling, text_pooling
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.text_models import TUNING_FILE, locate_text_model

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runner, Runtime


class _Model(NamedTuple):
    run: "Runner"
    tokenize: Tokenizing
    most_tokens: int


class TextEncoder(Pretrained):
    stored_as: ClassVar = "text"
    reads: ClassVar = "text"
    added_later: ClassVar = {"pooling": None}

    pooling: Literal["first", "mean", "last"] | None = None  # by default, the model's own

    def locate(self, library: Library) -> Weights:
        weights = locate_text_model(library, self.model, self.weights)
        if str(weights.json("config.json").get("model_type")).startswith("siglip"):
            raise UsageError(
                f"{library.stage}: SigLIP's text tower gives one vector for a whole, padded text, "
                f"and none for its words. Add --set {library.stage}.extractor=clip_text "
                f"--set {library.stage}.model={self.model}, or choose a text model."
            )
        return weights

    def describe(self, weights: Weights) -> dict[str, Any]:
        tuning = weights.json(TUNING_FILE)
        info = {"pooling": self.pooling or text_pooling(weights.json)}
        return info | ({"tuned_on": tuning} if tuning else {})

    def load(self, weights: Weights, runtime: "Runtime") -> _Model:
        from reelcache.extract.extractors.text.encoder_network import build_text_network

        is_said = self.pooling or declared_pooling(weights.json)
        inferred = None if is_said else text_pooling(weights.json)
        network, tokenize, most_tokens = build_text_network(weights, runtime.device, inferred)
        return _Model(runtime.place(network, (64, 1024)), tokenize, most_tokens)

    def extract(self, model: _Model, samples: Sequence[Sample]) -> list[Computed]:
        results: dict[int, Computed] = {}
        fitting = []
        for group in model.tokenize([sample.text for sample in samples]):
            if failure := misfit(self.model, group.inputs_N2L.shape[2], model.most_tokens):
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


def misfit(model: str, tokens: int, most_tokens: int) -> Failure | None:
    """A text is never cut."""
    if 0 < tokens <= most_tokens:
        return None
    return Failure(f"it has {tokens:,} tokens, and {model} takes 1 to {most_tokens:,}")
