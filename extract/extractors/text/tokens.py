"""Tokenizes thousands of texts as whole arrays, and each distinct sentence only once."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reelcache.features.annotations import Text
from reelcache.features.common.rows import Array

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

PROBE = Text("probe", "Why did the dog run?", "to get the ball")


class Tokens(NamedTuple):
    """Of N texts with L tokens each."""

    texts_N: list[int]  # which ones they are
    inputs_N2L: Array  # ids and type ids
    offsets_NL2: Array
    spans_N22: Array


class _Template(NamedTuple):
    """A text is five pieces: special tokens, a sentence, more of them, a sentence, and more."""

    specials: list[Array]  # three, each (S, 4): id, type, first and last character
    types: list[int]  # of the two sentences

    @classmethod
    def of(cls, encoding: "Encoding") -> "_Template":
        pieces: list[list[tuple[int, ...]]] = [[], [], []]
        types, piece = [0, 0], 0
        for id, type, sentence in zip(
            encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True
        ):
            if sentence is None:
                pieces[piece].append((id, type, 0, 0))
            else:
                types[sentence], piece = type, sentence + 1
        return cls([np.array(each, np.int32).reshape(-1, 4) for each in pieces], types)


class Tokenizing:
    def __init__(self, tokenizer: "Tokenizer", as_pairs: bool, prefix: str = "") -> None:
        """Unless `as_pairs`, a question and its candidate are one sentence, a space between."""
        self._tokenizer, self.as_pairs, self._prefix = tokenizer, as_pairs, prefix
        single, pair = tokenizer.encode(PROBE.question), tokenizer.encode(*PROBE[1:3])
        self._templates = _Template.of(single), _Template.of(pair if as_pairs else single)
        self.has_class_token = len(self._templates[0].specials[0]) > 0

    def __call__(self, texts: Sequence[Text]) -> Iterator[Tokens]:
        """The texts, in groups of one length."""
        if self._prefix:
            texts = [text._replace(question=self._prefix + text.question) for text in texts]
        asked_N = np.array([len(text.question) for text in texts])
        is_pair_N = np.array([self.as_pairs and text.candidate is not None for text in texts], int)
        numbers = {"": 0}  # of the distinct sentences
        sentences = (
            (text.question, text.candidate or "") if self.as_pairs else (text.joined, "")
            for text in texts
        )
        numbered = [numbers.setdefault(each, len(numbers)) for each in chain(*sentences)]
        table_T4, counts = self._table(list(numbers))

        pieces_N5 = np.empty((len(texts), 5), int)
        pieces_N5[:, 1::2] = np.reshape(numbered, (-1, 2))
        pieces_N5[:, ::2] = len(numbers) + 3 * is_pair_N[:, None] + np.arange(3)
        added_N54 = np.zeros((len(texts), 5, 4), np.int32)  # to the table's rows of each piece
        added_N54[:, 1::2, 1] = np.array([each.types for each in self._templates])[is_pair_N]
        added_N54[:, 3, 2:] = asked_N[:, None] + 1

        lengths_N = counts[pieces_N5].sum(1)
        order_N = np.argsort(lengths_N, kind="stable")
        cuts = np.unique(lengths_N[order_N], return_index=True)[1]
        ends = counts.cumsum()
        for start, end in pairwise([*cuts, len(texts)]):
            group = order_N[start:end]
            pieces, length = pieces_N5[group].ravel(), lengths_N[group[0]]
            sizes = counts[pieces]
            rows = np.repeat(ends[pieces] - sizes.cumsum(), sizes) + np.arange(sizes.sum())
            tokens = table_T4[rows] + np.repeat(added_N54[group].reshape(-1, 4), sizes, axis=0)
            tokens_NL4 = tokens.reshape(len(group), length, 4)
            spans_N22 = self._spans(sizes.reshape(-1, 5), tokens_NL4[..., 2], asked_N[group])
            if self._prefix:
                self._hide_prefix(tokens_NL4[..., 2:], spans_N22[:, 0])
            yield Tokens(
                group.tolist(),
                np.ascontiguousarray(tokens_NL4[..., :2].swapaxes(1, 2)),
                np.ascontiguousarray(tokens_NL4[..., 2:]),
                spans_N22,
            )

    def _hide_prefix(self, offsets_NL2: Array, question_N2: Array) -> None:
        """Like special tokens, the prefix's stand for no characters and lie in no span."""
        places_L, (first_N1, end_N1) = np.arange(offsets_NL2.shape[1]), question_N2.T[..., None]
        is_asked_NL = (first_N1 <= places_L) & (places_L < end_N1)
        offsets_NL2[:] = (offsets_NL2 - len(self._prefix)).clip(0)
        question_N2[:, 0] += (is_asked_NL & (offsets_NL2[..., 1] == 0)).sum(1)

    def _table(self, sentences: list[str]) -> tuple[Array, Array]:
        """The tokens of the sentences and then of the templates, and how many each of those has."""
        encodings = self._tokenizer.encode_batch(sentences, add_special_tokens=False)
        counts = [len(encoding) for encoding in encodings]
        table_T4 = np.zeros((sum(counts), 4), np.int32)
        table_T4[:, 0] = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int32)
        offsets = chain.from_iterable(chain.from_iterable(e.offsets for e in encodings))
        table_T4[:, 2:] = np.fromiter(offsets, np.int32).reshape(-1, 2)
        specials = [piece for template in self._templates for piece in template.specials]
        return np.concatenate([table_T4, *specials]), np.array([*counts, *map(len, specials)])

    def _spans(self, sizes_N5: Array, starts_NL: Array, asked_N: Array) -> Array:
        """The tokens of the question and of the candidate. One that has none is an empty span."""
        spans_N4 = sizes_N5.cumsum(1)[:, :4]
        if not self.as_pairs:
            answered_N = (starts_NL >= asked_N[:, None].clip(1)).sum(1)
            spans_N4[:, 3] = spans_N4[:, 1]
            spans_N4[:, 1:3] = (spans_N4[:, 3] - answered_N)[:, None]
        spans_N4[spans_N4[:, 0] == spans_N4[:, 1], :2] = 0
        unanswered_N = spans_N4[:, 2] == spans_N4[:, 3]
        spans_N4[unanswered_N, 2:] = spans_N4[unanswered_N, 1:2]
        return spans_N4.astype(np.int32).reshape(-1, 2, 2)
