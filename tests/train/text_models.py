"""Tiny text models with seeded weights, so that tests of `lm` need no download."""

from string import ascii_lowercase

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.features.published import WORDS
from tests.train.choices import COLOURS

_SPECIALS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_WORDS = [*_SPECIALS.values(), *WORDS, *COLOURS, "why", "is", "the", "which", "very", "a", "it"]
_WORDS += ["glass", "metal", "wood"]
VOCABULARY = {
    word: number for number, word in enumerate(dict.fromkeys([*_WORDS, *ascii_lowercase]))
}
CAUSAL = ("gpt2", "llama", "qwen2", "qwen3", "bloom")
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_OWN_SIZES = {
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "bloom": {},
    "distilbert": {"hidden_dim": 32},
    "t5": {"d_kv": 16, "d_ff": 32},
    "electra": {"intermediate_size": 32, "embedding_size": 16},
    "qwen2": {"intermediate_size": 32, "num_key_value_heads": 1},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16},
}


def write_text_model(folder, kind="bert", seed=0, **options):
    torch.manual_seed(seed)
    sizes = _SIZES | _OWN_SIZES.get(kind, {"intermediate_size": 32}) | options
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), pad_token_id=0, **sizes
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    backend = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if kind not in CAUSAL:
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if kind == "bert" else [])]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, **_SPECIALS
    )
    tokenizer.save_pretrained(folder)
    return folder
