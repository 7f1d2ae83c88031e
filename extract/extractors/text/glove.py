"""GloVe's word vectors, from the published text files."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.extract.items import Result
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array, Failure
from reelcache.features.weights.library import CHECKPOINT, Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

UNKNOWN = -1
# As in the Penn Treebank, which GloVe's vocabulary follows: "don't" is "do" and "n't".
_WORD = re.compile(r"\w+?(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|\w+|\S", re.IGNORECASE)


class WordVectors:
    """Only the words are held in memory: the largest file has 5 GB of numbers, mostly unused."""

    def __init__(self, path: Path) -> None:
        self.path, self.width = path, 0
        self.tokens: dict[str, int] = {}
        self._starts: list[int] = []  # of each token's line in the file
        self.vector = cache(self._read_vector)
        start = 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                self._index(number, start, line.rstrip(b" \r\n"))
                start += len(line)
        if not self.tokens:
            raise self._malformed("it has no words")

    def token(self, word: str) -> int:
        return self.tokens.get(word, self.tokens.get(word.lower(), UNKNOWN))

    def _index(self, number: int, start: int, line: bytes) -> None:
        spaces = line.count(b" ")
        is_header = number == 1 and spaces == 1  # word2vec's and fastText's "words width"
        if not line or is_header:
            return
        self.width = self.width or spaces
        if spaces < max(self.width, 2):
            raise self._malformed(
                f"line {number:,} has {spaces} numbers, not {self.width or 'any'}"
            )
        try:
            word = line[: line.index(b" ")].decode("utf-8-sig")
        except UnicodeDecodeError:
            raise self._malformed(f"line {number:,} is not UTF-8") from None
        if spaces == self.width:  # a few words of glove.840B hold spaces, which no token does
            self.tokens.setdefault(word, len(self._starts))
        self._starts.append(start)
        if len(self._starts) == 1:
            self.vector(0)

    def _read_vector(self, token: int) -> Array:
        if token == UNKNOWN:
            return np.zeros(self.width, np.float32)
        with self.path.open("rb") as file:
            file.seek(self._starts[token])
            word, *numbers = file.readline().rstrip(b" \r\n").split(b" ")
        try:
            return np.array([float(number) for number in numbers], np.float32)
        except ValueError:
            name = word[:40].decode(errors="replace")
            raise self._malformed(f"{name!r} is followed by more than numbers") from None

    def _malformed(self, problem: str) -> UsageError:
        return UsageError(
            f"{self.path} is not a GloVe file: {problem}. It must be unzipped UTF-8 text, each "
            "line a word and its numbers with single spaces between."
        )


class GloVe(Pretrained):
    """GloVe's word vectors, whose file you give as `weights`."""

    stored_as: ClassVar = "glove"
    reads: ClassVar = "text"

    model: Literal["glove"]

    def locate(self, library: Library) -> Weights:
        source = "nlp.stanford.edu/projects/glove (unzip glove.840B.300d.zip)"
        weights = library.checkpoint(self.model, self.weights, source=source)
        if weights.random:
            raise UsageError(f"{library.stage}: GloVe has no random weights; give its text file.")
        return weights

    def describe(self, weights: Weights) -> dict[str, Any]:
        return {"pooling": "mean"}

    def load(self, weights: Weights, runtime: "Runtime") -> WordVectors:
        return WordVectors(weights.files[CHECKPOINT])

    def extract(self, model: WordVectors, samples: Sequence[Sample]) -> Iterator[Result]:
        for sample in samples:
            words = list(_WORD.finditer(sample.text.joined.replace("’", "'")))
            if not words:
                yield Failure("it has no words")
                continue
            tokens = [model.token(word[0]) for word in words]
            asked = sum(word.start() < len(sample.text.question) for word in words)
            yield {
                "features": np.stack([model.vector(token) for token in tokens]),
                "tokens": np.array(tokens, np.int32),
                "offsets": np.array([word.span() for word in words], np.int32),
                "spans": np.array([(0, asked), (asked, len(words))], np.int32),
            }
