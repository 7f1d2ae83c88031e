"""Dependency parses by spaCy, for B2A's graph of words."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from reelcache.extract.extractor import Pretrained, Sample
from reelcache.features.common.errors import UsageError
from reelcache.features.common.folders import user_path
from reelcache.features.common.rows import Row
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime

_UNUSED = ["ner", "lemmatizer", "tagger", "attribute_ruler"]


class Parses(Pretrained):
    """Dependency parses for `b2a`, by an installed spaCy pipeline or its folder."""

    stored_as: ClassVar = "parses"
    reads: ClassVar = "text"

    model: str = "en_core_web_sm"  # an installed pipeline, or its folder
    weights: None = None

    def locate(self, library: Library) -> Weights:
        if find_spec("spacy") is None:
            raise UsageError(
                f"{library.stage} needs spaCy and its model: `pip install spacy`, then "
                f"`python -m spacy download {self.model}`."
            )
        root = user_path(self.model)
        package = find_spec(self.model) if self.model.isidentifier() else None
        if package and package.origin:
            root = Path(package.origin).parent
        elif not library.own_code:  # a pipeline's config names functions to call
            raise UsageError(f"{library.stage}: {self.model} is not an installed spaCy pipeline.")
        configs = [*root.glob("config.cfg"), *root.glob("*/config.cfg")]
        if not configs:
            raise UsageError(
                f"{library.stage}: there is no spaCy pipeline {self.model}. Get it with "
                f"`python -m spacy download {self.model}`, or name its folder as the model."
            )
        folder = configs[0].parent.absolute()
        paths = (path for path in folder.rglob("*") if path.is_file())
        return Weights(files={p.relative_to(folder).as_posix(): p for p in paths}, folder=folder)

    def load(self, weights: Weights, runtime: "Runtime") -> Any:
        import spacy

        pipeline = spacy.load(weights.folder, exclude=_UNUSED)
        if "parser" not in pipeline.pipe_names:
            raise UsageError("it has no parser")
        return pipeline

    def extract(self, model: Any, samples: Sequence[Sample]) -> Iterator[Row]:
        # Parsed apart, so that a question has the same parse beside each of its candidates.
        pairs = [(sample.text.question, sample.text.candidate or "") for sample in samples]
        sentences = list(dict.fromkeys(sentence for pair in pairs for sentence in pair))
        edges = {}
        for sentence, parsed in zip(sentences, model.pipe(sentences), strict=True):
            ranges = [
                (word.idx, word.idx + len(word), word.head.idx, word.head.idx + len(word.head))
                for word in parsed
                if not word.is_space
            ]
            edges[sentence] = np.array(ranges, np.int32).reshape(-1, 4)
        for question, candidate in pairs:
            yield {"edges": np.concatenate([edges[question], edges[candidate] + len(question) + 1])}
