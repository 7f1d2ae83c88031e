"""A tiny BERT-like tokenizer, so that tests of text need no download."""

from tokenizers import BertWordPieceTokenizer

from tests.features.published import WORDS

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "why", "is", "the", "person", "1"]
VOCABULARY += [*"[]_?.", "jump", "##s", *(word for word in WORDS if word != "jumps")]


def word_pieces():
    return BertWordPieceTokenizer({token: number for number, token in enumerate(VOCABULARY)})
