"""Any text encoder of transformers, such as BERT or DeBERTa-V3: one vector for each token."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.items import Result
from reelcache.features.annotations import Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array, Failure, Row
from reelcache.features.weights.hub import TOKENIZER_FILES
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

    from reelcache.extract.engine.runtime import Outputs, Runner, Runtime

_POOLING = "1_Pooling/config.json"  # of sentence-transformers
_TUNING = "tuning.json"  # of `reelcache tune-text`


class TextModel(NamedTuple):
    run: "Runner"
    tokenizer: "Tokenizer"
    most_tokens: int


class TextEncoder(Pretrained):
    """A question and its candidate are encoded as the tokenizer's sentence pair."""

    stored_as: ClassVar = "text"
    reads: ClassVar = "text"

    def locate(self, library: Library) -> Weights:
        weights = library.folder(self.model, self.weights, [*TOKENIZER_FILES, _POOLING, _TUNING])
        vocabularies = ("tokenizer.json", "vocab.txt", "vocab.json", ".model")
        # transformers would build an empty tokenizer, and every word would be unknown.
        if not any(name.endswith(vocabularies) for name in weights.files):
            raise UsageError(
                f"{library.stage}: {weights.folder} has no tokenizer. Save it there with "
                "`tokenizer.save_pretrained`."
            )
        return weights

    def describe(self, weights: Weights) -> dict[str, Any]:
        pooling, tuning = weights.json(_POOLING), weights.json(_TUNING)
        by_mean = pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean"
        info = {"pooling": tuning.get("pooling", "mean" if by_mean else "first")}
        return info | ({"tuned_on": tuning} if tuning else {})

    def load(self, weights: Weights, runtime: "Runtime") -> TextModel:
        from reelcache.extract.extractors.text.encoder_network import build_text_network

        network, tokenizer, most_tokens = build_text_network(weights)
        return TextModel(runtime.place(network, (64, 1024)), tokenizer, most_tokens)

    def extract(self, model: TextModel, samples: Sequence[Sample]) -> Iterator[Result]:
        texts = [sample.text for sample in samples]
        encodings = model.tokenizer.encode_batch([self._sentences(text) for text in texts])
        fitting = [0 < len(encoding) <= model.most_tokens for encoding in encodings]
        stacks = [
            np.array([[encoding.ids, encoding.type_ids]] if fits else [], np.int32)
            for encoding, fits in zip(encodings, fitting, strict=True)
        ]
        for text, encoding, outputs in zip(texts, encodings, model.run(stacks), strict=True):
            if outputs:
                yield self._row(text, encoding, outputs)
            else:
                limit = f"{self.model} takes 1 to {model.most_tokens:,}"
                yield Failure(f"it has {len(encoding):,} tokens, and {limit}")

    def _sentences(self, text: Text) -> str | tuple[str, str]:
        return text.question if text.candidate is None else (text.question, text.candidate)

    def _row(self, text: Text, encoding: "Encoding", outputs: "Outputs") -> Row:
        sentences = encoding.sequence_ids  # 0 in the question, 1 in the candidate, or None
        shifts = {0: 0, 1: len(text.question) + 1}
        offsets = [
            (0, 0) if sentence is None else (start + shifts[sentence], end + shifts[sentence])
            for sentence, (start, end) in zip(sentences, encoding.offsets, strict=True)
        ]
        question = _span(sentences, 0, otherwise=0)
        candidate = _span(sentences, 1, otherwise=question[1])
        return text_row(outputs["features"][0], encoding.ids, offsets, (question, candidate))


def text_row(
    features_LD: Array,
    tokens: Sequence[int],
    offsets: Sequence[tuple[int, int]],
    spans: Sequence[tuple[int, int]],
) -> Row:
    return {
        "features": features_LD,
        "tokens": np.array(tokens, np.int32),
        "offsets": np.array(offsets, np.int32),
        "spans": np.array(spans, np.int32),
    }


def _span(sentences: list[int | None], sentence: int, otherwise: int) -> tuple[int, int]:
    start = sentences.index(sentence) if sentence in sentences else otherwise
    return start, start + sentences.count(sentence)
