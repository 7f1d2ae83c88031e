"""Any vision-language model of transformers: one caption for each equal stretch of a video."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import Field

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.frames import Count, Pixels, ReadsFrames
from reelcache.extract.items import Result
from reelcache.extract.media.requests import FrameRequest, ShortSide
from reelcache.extract.media.sampling import Spread
from reelcache.features.captions import Caption, captions_to_row
from reelcache.features.common.rows import Array, Failure
from reelcache.features.weights.hub import PROCESSOR_FILES
from reelcache.features.weights.library import Library, Weights
from reelcache.features.weights.transformers_files import locate_text_model

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime
    from reelcache.extract.extractors.captions.writer import CaptionWriter

_STOP = re.compile(r"""[.!?]['"]?(?=\s|$)""")
_BEFORE_A_NAME = re.compile(
    r"\b(?:mrs?|ms|mx|mt|prof|capt|lt|sgt|vs?|e\.g|i\.e|(?-i:Gen|Col|Rev|Sen|Rep|Gov|Pres))\.$",
    re.IGNORECASE,
)
_ABBREVIATION = re.compile(
    r"(?<![\w'’])(?:[A-Z]|(?i:(?:[a-z]\.)+[a-z]|ph\.d|st|dr|jr|sr|inc|ltd|co|corp|bros|dept|ave"
    r"|blvd|rd|ft|lbs?|oz|approx|etc|vol|jan|feb|aug|sept?|oct|nov|dec))\.$"
)
_NUMBERED = re.compile(r"(?:no|nr|fig)\.\s+(?:\d|$)", re.IGNORECASE)
_OPENING = re.compile(
    r"\s+(?:The|An?|It|Its|He|She|They|We|You|I|His|Her|Their|There|This|That|These|Those|In|On"
    r"|At|And|But|So|Then|What|When|Some|One|Two)[\s',]"
)


def sentence_ends(text: str, is_whole: bool = True) -> Iterator[int]:
    """After an abbreviation such as U.S., only a word that usually opens a sentence begins one."""
    for stop in _STOP.finditer(text):
        end = stop.end()
        before = text[max(end - 16, 0) : end]
        word = re.split(r"\W", before[:-1])[-1]
        if _BEFORE_A_NAME.search(before) or _NUMBERED.match(text, end - len(word) - 1):
            continue
        after = text[end : end + 16] + " " * is_whole  # else its last word may yet go on
        is_last = is_whole and end == len(text)
        if is_last or not _ABBREVIATION.search(before) or _OPENING.match(after):
            yield end


class Captioner(ReadsFrames):
    """A vision-language model of transformers, which describes the video in words."""

    stored_as: ClassVar = "captions"

    count: Count = 4
    """The video is cut into this many equal stretches, and each gets a caption."""
    stills: Annotated[int, Field(ge=1, le=64)] = 1
    """How many frames the model sees for each caption."""
    longest_side: Pixels = 512
    """The size of those frames in pixels, before the model's processor has them."""
    prompt: Annotated[str, Field(min_length=1)] = "Write a short caption for this image."
    """What the model is asked, if it has a chat template."""
    most_tokens: Count = 48
    """The most tokens that the model may write for a caption."""
    sentences: Count = 1
    """How many sentences are kept, since small models invent more as they go on."""

    def locate(self, library: Library) -> Weights:
        companions = [*PROCESSOR_FILES, "chat_template.*", "generation_config.json"]
        return locate_text_model(library, self.model, self.weights, companions)

    def load(self, weights: Weights, runtime: "Runtime") -> "CaptionWriter":
        from reelcache.extract.extractors.captions.writer import CaptionWriter

        return CaptionWriter(weights, runtime, self.prompt, self.stills, self.most_tokens)

    def request(self, model: "CaptionWriter") -> FrameRequest:
        size = ShortSide(self.longest_side, longest=self.longest_side)
        return FrameRequest(Spread(self.count * self.stills), size, decoder=self.decoder)

    def extract(self, model: "CaptionWriter", samples: Sequence[Sample]) -> Iterator[Result]:
        stills, stretches = [], []
        for video in (sample.frames for sample in samples):
            # A video of very few frames gets fewer captions.
            positions_CS, firsts_C = np.unique(
                video.positions.reshape(self.count, self.stills), axis=0, return_index=True
            )
            stills.append(video.pixels[positions_CS])
            middles_C = video.times.reshape(self.count, self.stills)[firsts_C].mean(1)
            stretches.append(_stretches(middles_C))
        for written, spans in zip(model.write(stills, self.is_complete), stretches, strict=True):
            texts = map(self.shortened, written)
            captions = [Caption(t, *span) for t, span in zip(texts, spans, strict=True) if t]
            yield captions_to_row(captions) if captions else Failure(f"{self.model} wrote nothing")

    def is_complete(self, text: str) -> bool:
        """Whether further words would be dropped. A last full stop may yet be a decimal point."""
        return sum(end < len(text) for end in sentence_ends(text, is_whole=False)) >= self.sentences

    def shortened(self, text: str) -> str:
        """A sentence that the limit of tokens cut off is dropped, unless it is the only one."""
        text = " ".join(text.split())
        ends = list(sentence_ends(text))[: self.sentences]
        return text[: ends[-1]] if ends else text


def _stretches(middles_C: Array) -> list[tuple[float, float] | tuple[None, None]]:
    """Each reaches halfway to the next, and the outer ones as far outwards."""
    if len(middles_C) == 1:
        return [(None, None)]
    mirrored = np.pad(middles_C, 1, "reflect", reflect_type="odd")
    return list(pairwise(((mirrored[:-1] + mirrored[1:]) / 2).clip(0).round(3).tolist()))
