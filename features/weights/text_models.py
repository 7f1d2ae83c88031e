"""What extracting with a text model of transformers shares with tuning one."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from reelcache.features.common.errors import UsageError
from reelcache.features.weights.hub import TOKENIZER_FILES
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import load_companion, load_model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

POOLING_FILE = "1_Pooling/config.json"  # of sentence-transformers
TUNING_FILE = "tuning.json"  # of `reelcache tune-text`


def locate_text_model(
    library: Library,
    model: str,
    weights: str | None = None,
    companions: Iterable[str] = (POOLING_FILE, TUNING_FILE),
) -> Weights:
    found = library.folder(model, weights, [*TOKENIZER_FILES, *companions])
    vocabularies = ("tokenizer.json", "vocab.txt", "vocab.json", ".model")
    # transformers would build an empty tokenizer, and every word would be unknown.
    if not any(name.endswith(vocabularies) for name in found.files):
        raise UsageError(
            f"{library.stage}: {found.folder} has no tokenizer. Save it there with "
            "`tokenizer.save_pretrained`."
        )
    return found


def load_text_model(weights: Weights) -> tuple[Any, Any, int]:
    """The part of a model that encodes tokens, its tokenizer, and the most tokens that it takes."""
    from transformers import AutoTokenizer

    model, tokenizer = load_model(weights), load_companion(AutoTokenizer, weights)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    model = getattr(model, "text_model", model)
    if hasattr(model, "pooler"):
        model.pooler = None
    return model, tokenizer, most_tokens(model.config, tokenizer)


def most_tokens(config: Any, tokenizer: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or -1
    return int(min(tokenizer.model_max_length, positions if positions > 0 else 512))


def literal(tokenizer: Any) -> "Tokenizer":
    """Neither cuts nor pads, whatever its file says, and reads "[SEP]" in a question as text."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"its {type(tokenizer).__name__} does not say which characters each token stands for. "
            "Choose a model with a tokenizer.json."
        )
    backend: Tokenizer = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return backend
