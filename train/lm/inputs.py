"""What `lm` reads: a question's own words, and the stages that serve as evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from reelcache.features import captions
from reelcache.features.annotations import Question, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.transformers_files import literal, load_companion, max_tokens
from reelcache.train.interface import Input, Stages
from reelcache.train.lm import pretrained
from reelcache.train.lm.pretrained import LanguageSettings
from reelcache.train.videoqa.methods.mcr import MOST_KEYWORDS

_USUAL_EVIDENCE = ("image", "appearance", "motion", "audio", captions.STAGE, captions.TRANSCRIPT)
_FEWEST_TEXT_TOKENS = 8
_CAPTION_ARRAYS = ("utf8", "lengths", "times")


class Tokenization:
    """A text model's tokenizer, which lays out a question, its candidate and captions."""

    def __init__(self, settings: LanguageSettings) -> None:
        from transformers import AutoTokenizer

        weights = pretrained.locate(settings)
        tokenizer = load_companion(AutoTokenizer, weights)
        self._backend = backend = literal(tokenizer)
        self._words = lru_cache(64)(lambda text: backend.encode(text, add_special_tokens=False).ids)
        pair = backend.encode("a", "a")
        question, candidate = (np.flatnonzero(np.array(pair.sequence_ids) == n) for n in (0, 1))
        self.before: list[int] = pair.ids[: question[0]]
        self.before += self._words(pretrained.prefix_of(settings, weights).rstrip(" "))
        self._between: list[int] = pair.ids[question[-1] + 1 : candidate[0]]
        self._after: list[int] = pair.ids[candidate[-1] + 1 :]
        # Without a separator, a candidate's first word would run into the question's last.
        self._gap = "" if self._between else " "
        takes_types = "token_type_ids" in tokenizer.model_input_names
        self.candidate_type: int = pair.type_ids[-1] if takes_types else 0

        self.limit = max_tokens(pretrained.config_of(weights), tokenizer)
        specials = len(self.before + self._between + self._after)
        self._cut_at = max(2, min(settings.max_tokens or self.limit, self.limit // 2) - specials)
        self._cuts = settings.cuts_text

    def ids(self, text: Text) -> Array:
        question, candidate = self._parts(text)
        ending = self._after if text.candidate is None else self._between + candidate + self._after
        return np.array(self.before + question + ending, np.int32)

    def spans(self, text: Text) -> Array:
        """Where the question's tokens lie, and the candidate's, as the text stage stores that."""
        question, candidate = self._parts(text)
        ends = np.cumsum([*map(len, (self.before, question, self._between, candidate))])
        return ends.astype(np.int32).reshape(2, 2)

    def offsets(self, text: Text) -> Array:
        """The characters of the candidate's tokens in `text.joined`. Those before get (0, 0)."""
        start, end = self.spans(text)[1]
        found = self._backend.encode(self._gap + (text.candidate or ""), add_special_tokens=False)
        ranges_L2 = np.array(found.offsets, int).reshape(-1, 2)[: end - start]
        shift = len(text.question) + 1 - len(self._gap)
        return np.pad(ranges_L2 + shift, ((start, 0), (0, 0)))

    def _parts(self, text: Text) -> tuple[list[int], list[int]]:
        question = self._words(text.question)
        candidate = self._words(self._gap + text.candidate) if text.candidate else []
        if not self._cuts:
            return question, candidate
        question = question[: self._cut_at * 3 // 4]
        return question, candidate[: self._cut_at - len(question)]

    def caption_ids(self, most: int, *arrays: Array) -> Array:
        """Of too many captions, as many as fit are taken evenly from start to end."""
        found = captions.captions_from_row(dict(zip(_CAPTION_ARRAYS, arrays, strict=True)))
        parts = [self._words(self._gap + caption.text)[:most] for caption in found]
        for count in range(min(len(parts), most), 0, -1):
            kept = [parts[round(place)] for place in np.linspace(0, len(parts) - 1, count)]
            if sum(map(len, kept)) <= most:
                return np.array([id for part in kept for id in part], np.int32)
        return np.zeros(0, np.int32)


@dataclass(frozen=True)
class _Budget:
    """How the model's length is shared. Captions and features come first, and text has the rest."""

    tokens: Tokenization
    for_text: int
    for_captions: int  # of each stage

    @classmethod
    def of(cls, settings: LanguageSettings, stages: Stages) -> "_Budget":
        tokens, names = tokens_for(settings), evidence_stages(settings, stages)
        written = sum(f"{name}.utf8" in stages for name in names)
        for_captions = min(settings.caption_tokens, tokens.limit * 3 // 8)
        if settings.cuts_text:
            return cls(tokens, tokens.limit, for_captions)
        for_captions //= max(1, written)
        evidence = written * for_captions + (len(names) - written) * settings.feature_tokens
        if (rest := tokens.limit - evidence - MOST_KEYWORDS) < _FEWEST_TEXT_TOKENS:
            raise UsageError(
                f"{settings.lm} reads {tokens.limit:,} tokens, and the evidence would take "
                f"{evidence:,}. Lower feature_tokens or caption_tokens."
            )
        return cls(tokens, min(rest, settings.max_tokens or rest), for_captions)

    def __call__(self, item: Text | str, *caption_arrays: Array) -> Array:
        """The tokens of a whole text, or of a video's captions."""
        if isinstance(item, str):
            return self.tokens.caption_ids(self.for_captions, *caption_arrays)
        if len(ids := self.tokens.ids(item)) > self.for_text:
            raise UsageError(
                f"The text of {item.id} has {len(ids):,} tokens, and lm has room for "
                f"{self.for_text:,}. Shorten it, or train with more room: without max_tokens, "
                "with fewer caption_tokens or feature_tokens, or with a longer model for lm."
            )
        return ids


def tokens_for(settings: LanguageSettings) -> Tokenization:
    return _kept_tokens(settings, pretrained.digest(pretrained.locate(settings)))


@lru_cache(1)
def _kept_tokens(settings: LanguageSettings, digest: str) -> Tokenization:
    return Tokenization(settings)


def word_inputs(settings: LanguageSettings, stages: Stages) -> dict[str, Input]:
    budget = _Budget.of(settings, stages)
    return {
        "words": Input((), "text", budget, ragged=True),
        "spans": Input((), "text", budget.tokens.spans),
    }


def evidence_stages(settings: LanguageSettings, stages: Stages) -> list[str]:
    if settings.evidence is None:
        if usual := [name for name in _USUAL_EVIDENCE if name in stages]:
            return usual
        raise UsageError(
            f"This dataset has none of {', '.join(_USUAL_EVIDENCE)}. Extract or import one, name "
            "other stages with --set evidence=, or use the text alone with --set evidence=none."
        )
    for name in settings.evidence:
        if name in stages and stages[name].per != "media":
            raise UsageError(f"evidence names stages of the video, and {name} is one of the text.")
    return list(settings.evidence)


def evidence_inputs(
    settings: LanguageSettings, stages: Stages, names: Iterable[str]
) -> dict[str, Input]:
    """Captions come as "captions/STAGE", and vectors as "features/STAGE"."""
    inputs, budget = {}, _Budget.of(settings, stages)
    for name in names:
        if f"{name}.utf8" in stages:
            arrays = tuple(f"{name}.{array}" for array in _CAPTION_ARRAYS)
            spec = Input(arrays, convert=budget, ragged=True, resized=True, may_be_absent=True)
            inputs[f"captions/{name}"] = spec
        else:
            silent = name == "audio"
            pool = _Pool(settings.feature_tokens)
            spec = Input((name,), convert=pool, ragged=True, resized=True, may_be_absent=silent)
            inputs[f"features/{name}"] = spec
    return inputs


@dataclass(frozen=True)
class _Pool:
    """A row of any length as at most `count` vectors, each the mean of a stretch of it."""

    count: int

    def __call__(self, _: str, row: Array) -> Array:
        if not len(row):
            return row
        stretches = np.array_split(np.atleast_2d(row), min(self.count, len(np.atleast_2d(row))))
        means = [part.reshape(-1, row.shape[-1]).mean(0, np.float32) for part in stretches]
        return np.stack(means).astype(np.result_type(row.dtype, np.float16))


def text_lengths(questions: Sequence[Question]) -> Array:
    """Words stand in for tokens, to put like lengths into a batch."""
    return np.array([len(" ".join([q.text, *q.choices]).split()) for q in questions])
