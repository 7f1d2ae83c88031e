"""Loads transformers models from files that are already on disk. Their code is never trusted."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from reelcache.features.common.errors import UsageError
from reelcache.features.weights.checkpoints import read_tensors, refuse_misfit
from reelcache.features.weights.hub import TOKENIZER_FILES
from reelcache.features.weights.library import CHECKPOINT, RANDOM, Library, Weights

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Models and quantisations that fetch CUDA kernels from the hub, whatever `use_kernels` says.
_NEED_HUB_KERNELS = {"mra", "rwkv", "yoso", "eetq", "fbgemm_fp8", "fp8", "mxfp4", "mxfp8", "nvfp4"}


def load_companion(auto_class: Any, weights: Weights, **options: Any) -> Any:
    """A model's config, tokenizer or processor."""
    with _quiet():
        return auto_class.from_pretrained(
            weights.folder, local_files_only=True, trust_remote_code=False, **options
        )


def load_model(weights: Weights, mapping: Any = None, precision: str = "float32") -> Any:
    """The model of `mapping` that the config names. A pooler without weights is removed."""
    import torch
    import transformers

    mapping = transformers.MODEL_MAPPING if mapping is None else mapping
    config = load_companion(transformers.AutoConfig, weights)
    # The file could name kernels to fetch and run.
    config._attn_implementation = config._experts_implementation = None
    quantisation = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    for kind in _NEED_HUB_KERNELS & {config.model_type, quantisation}:
        if torch.cuda.is_available():
            raise UsageError(
                f"{kind} models download code and run it where there is a GPU. Choose another "
                "model, or hide the GPUs with CUDA_VISIBLE_DEVICES=''."
            )
    if type(config) not in mapping:
        raise UsageError(f"a {config.model_type} model cannot serve this stage.")
    classes = mapping[type(config)]
    model_class = classes[0] if isinstance(classes, tuple) else classes
    with _quiet():
        if weights.random:
            return model_class(config).to(getattr(torch, precision))
        checkpoint = weights.files.get(CHECKPOINT)
        model, report = model_class.from_pretrained(
            None if checkpoint else weights.folder,
            config=config,
            state_dict=read_tensors(checkpoint) if checkpoint else None,
            dtype=getattr(torch, precision),
            local_files_only=True,
            use_kernels=False,  # or `eval()` on a GPU would fetch code from the hub, and run it
            ignore_mismatched_sizes=True,  # to be refused below, by name
            output_loading_info=True,
        )
    missing = {key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")}
    if poolers := {key for key in missing if key.startswith("pooler.")}:
        model.pooler = None  # classifiers are saved without it
    # Heads may be left over, but not further layers of the network itself.
    own = {_without_numbers(key) for key in model.state_dict()}
    extra = [
        key
        for key in report["unexpected_keys"]
        if _without_numbers(key.removeprefix(f"{model.base_model_prefix}.")) in own
    ]
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    refuse_misfit(
        checkpoint or weights.folder, missing=missing - poolers, misshapen=misshapen, extra=extra
    )
    return model


def _without_numbers(key: str) -> str:
    return ".".join(step for step in key.split(".") if not step.isdigit())


@contextmanager
def _quiet() -> Iterator[None]:
    """The library's load reports would only repeat what is checked here."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


POOLING_FILE = "1_Pooling/config.json"  # of sentence-transformers
PROMPTS_FILE = "config_sentence_transformers.json"  # never hashed: released stages did not read it
TUNING_FILE = "tuning.json"  # of `reelcache tune-text`
# Known to declare none, so that caches of earlier releases still serve offline.
_WITHOUT_PROMPTS = tuple(f"sentence-transformers/{n}-" for n in ("all", "paraphrase", "multi-qa"))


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


def fetch_prompts(library: Library, weights: Weights) -> None:
    """Puts the file that may declare a prefix into the model's folder, if the hub has one."""
    for repository, commit in weights.revisions.items():
        if POOLING_FILE in weights.files and not repository.startswith(_WITHOUT_PROMPTS):
            try:
                library.folder(f"{repository}@{commit}", RANDOM, [PROMPTS_FILE])
            except UsageError:
                setting = "prefix" if library.stage == "lm" else f"{library.stage}.prefix"
                raise UsageError(
                    f"{library.stage}: {PROMPTS_FILE} of {repository} cannot be downloaded, and it "
                    "says whether texts need a prefix. Try again with a network, or give --set "
                    f"{setting}=none or the prefix itself."
                ) from None


def load_text_model(weights: Weights) -> tuple[Any, Any, int]:
    """The part of a model that encodes tokens, its tokenizer, and the most tokens that it takes."""
    from transformers import AutoTokenizer

    model, tokenizer = load_model(weights), load_companion(AutoTokenizer, weights)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    model = getattr(model, "text_model", model)
    if hasattr(model, "pooler"):
        model.pooler = None
    return model, tokenizer, max_tokens(model.config, tokenizer)


def max_tokens(config: Any, tokenizer: Any) -> int:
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
