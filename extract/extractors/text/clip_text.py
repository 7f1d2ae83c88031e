"""CLIP's sentence vector, before and after its projection, since PACS trains that projection."""

from typing import TYPE_CHECKING, Any, ClassVar

from reelcache.extract.extractors.text.encoder import TextEncoder, TextModel
from reelcache.features.annotations import Text
from reelcache.features.common.rows import Row
from reelcache.features.weights.library import Weights

if TYPE_CHECKING:
    from tokenizers import Encoding

    from reelcache.extract.engine.runtime import Outputs, Runtime


class ClipText(TextEncoder):
    stored_as: ClassVar = "clip_text"

    def describe(self, weights: Weights) -> dict[str, Any]:
        return {}

    def load(self, weights: Weights, runtime: "Runtime") -> TextModel:
        from reelcache.extract.extractors.text.encoder_network import build_clip_text_network

        network, tokenizer, most_tokens = build_clip_text_network(weights)
        return TextModel(runtime.place(network, (64, 1024)), tokenizer, most_tokens)

    def _sentences(self, text: Text) -> str:
        return text.joined  # CLIP pools at the first end of a sentence, so a pair would be cut

    def _row(self, text: Text, encoding: "Encoding", outputs: "Outputs") -> Row:
        return {name: stacked[0] for name, stacked in outputs.items()}
