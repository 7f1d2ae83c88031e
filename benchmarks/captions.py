"""The `captions` stage on the real clips, against a transformers script. Downloads the model."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.extraction import extraction
from benchmarks.harness import Comparison, compare
from benchmarks.support.inputs import DATA
from reelcache.extract.extractors.captions.captioner import Captioner
from reelcache.extract.media.sampling import Spread
from reelcache.features.captions import captions_from_row
from reelcache.features.common.processor import has_bfloat16_units

_STAGE = Captioner(model="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
_CLIPS = (  # those that decord reads correctly
    *("intel_cars.mp4", "intel_people.mp4", "nasa_13013.mp4", "skateboarding_dog.mp4"),
    *("6037747123.mp4", "anet_GGSY1Qvo990.mp4", "mmaction_test.mp4", "intel_bottles.mp4"),
)


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    if device == "cpu" and DATA.is_dir() and not quick:  # a GPU check has no network
        transformers.AutoProcessor.from_pretrained(_STAGE.model)  # imports, for both sides
        for count in (1, len(_CLIPS)):
            with tempfile.TemporaryDirectory() as folder:
                yield _compare(Path(folder, "videos"), _CLIPS[:count])


def _compare(folder: Path, names: tuple[str, ...]) -> Comparison:
    folder.mkdir()
    paths, notes = [Path(shutil.copy(DATA / "videos" / name, folder)) for name in names], []

    def agree(expected, data) -> None:
        """Rounding and resizing change words, so only the counts must be equal."""
        rows = ({a: data[f"captions.{a}"][id] for a in data.arrays("captions")} for id in names)
        found = [caption.text for row in rows for caption in captions_from_row(row)]
        same = sum(a == b for a, b in zip(found, expected, strict=True))
        notes.append(f"{same} of {len(found)} captions are the same to the letter")

    ours = extraction(folder, "cpu", recipe="modern", stages=["captions"])
    work = f"`captions`, {len(names)} real clips"
    return replace(compare(work, "a script", lambda: _script(paths), ours, agree, 1), note=notes[0])


def _script(paths: list[Path]) -> list[str]:
    """In the same precision, without tiles, and in batches."""
    import decord

    processor = transformers.AutoProcessor.from_pretrained(_STAGE.model)
    processor.image_processor.do_image_splitting = False
    dtype = torch.bfloat16 if has_bfloat16_units() else torch.float32
    model = transformers.AutoModelForImageTextToText.from_pretrained(_STAGE.model, dtype=dtype)
    content = [{"type": "image"}, {"type": "text", "text": _STAGE.prompt}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    pictures, texts = [], []
    for video in map(decord.VideoReader, map(str, paths)):
        frames = video.get_batch(np.ravel(Spread(_STAGE.count)(len(video)))).asnumpy()
        pictures += [[Image.fromarray(frame)] for frame in frames]
    for start in range(0, len(pictures), 16):
        batch = pictures[start : start + 16]
        inputs = processor(images=batch, text=[prompt] * len(batch), return_tensors="pt")
        ids = model.generate(**inputs.to(dtype), do_sample=False, max_new_tokens=_STAGE.most_tokens)
        texts += processor.batch_decode(
            ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
    return list(map(_STAGE.shortened, texts))
