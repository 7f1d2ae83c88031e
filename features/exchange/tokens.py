"""Recovers what published text features leave out: which characters each token stands for."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from reelcache.features.annotations import Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array

_SPECIAL = re.compile(r"\[(CLS|SEP|PAD|UNK)\]|<(/?s|start|end|pad|unk)>", re.IGNORECASE)
_LOOK_AHEAD = 40  # characters; an unknown word is passed over
_TEXTS_PER_CALL = 2000


def lengths_before_zeros(values_KLD: Array) -> Array:
    """Each sequence ends at its first row of zeros."""
    filled_KL = values_KLD[..., 0] != 0
    filled_KL[~filled_KL] = values_KLD[~filled_KL].any(-1)
    lengths_K: Array = filled_KL.cumprod(-1).sum(-1)
    return lengths_K


def load_tokenizer(name: str, max_tokens: int) -> Any:
    from tokenizers import Tokenizer

    try:
        if Path(name).exists():
            file = Path(name) / "tokenizer.json" if Path(name).is_dir() else name
            tokenizer = Tokenizer.from_file(str(file))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises plain exceptions
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"Cannot load the tokenizer {name!r}: {reason}. Give --tokenizer a folder with a "
            "tokenizer.json, or `none` to do without the questions' and choices' spans."
        ) from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens, strategy="longest_first")
    return tokenizer


def encodings(tokenizer: Any, texts: Sequence[Text]) -> Iterator[Any]:
    pairs = ((text.question, text.candidate) for text in texts)
    while batch := list(islice(pairs, _TEXTS_PER_CALL)):
        yield from tokenizer.encode_batch(batch)


def retokenised(text: Text, encoding: Any) -> dict[str, Array]:
    """The tokens, offsets and spans of a text. None of them if its question or choice has none."""
    tokens_L = np.array(encoding.ids, np.int32)
    offsets_L2 = np.array(encoding.offsets, np.int32).reshape(-1, 2)
    parts = encoding.sequence_ids
    if 0 not in parts or 1 not in parts:
        return {}
    question, candidate = ((parts.index(p), parts.index(p) + parts.count(p)) for p in (0, 1))
    offsets_L2[candidate[0] : candidate[1]] += len(text.question) + 1
    spans = np.array([question, candidate], np.int32)
    return {"tokens": tokens_L, "offsets": offsets_L2, "spans": spans}


def aligned(text: Text, tokens: Sequence[str]) -> dict[str, Array] | None:
    """The offsets and spans of the given tokens. None if they spell another text."""
    haystack = _folded(text.joined)
    offsets: list[tuple[int, int]] = []
    cursor = lost = 0
    for token in tokens:
        piece = _folded(token.removeprefix("##") or token)
        start = haystack.find(piece, cursor, cursor + len(piece) + _LOOK_AHEAD) if piece else -1
        if start < 0:
            lost += not _SPECIAL.fullmatch(token)
            offsets.append((0, 0))
        else:
            cursor = start + len(piece)
            offsets.append((start, cursor))
    boundary = len(text.question)
    question = [i for i, (_, end) in enumerate(offsets) if 0 < end <= boundary]
    candidate = [i for i, (_, end) in enumerate(offsets) if end > boundary]
    if not question or lost > (len(question) + len(candidate)) / 3:
        return None
    end = (candidate or question)[-1] + 1
    spans = [[question[0], question[-1] + 1], [candidate[0] if candidate else end, end]]
    return {"offsets": np.array(offsets, np.int32), "spans": np.array(spans, np.int32)}


def _folded(text: str) -> str:
    """Lower case without accents, one character for one."""
    if text.isascii():
        return text.lower()
    return "".join(normalize("NFD", character.lower())[0] for character in text)
