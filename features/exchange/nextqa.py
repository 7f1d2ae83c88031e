"""NExT-QA's layout: per split, a file of video features and one of BERT features without ids."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from reelcache.features.annotations import Annotations, Question
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.rows import Array, Failure
from reelcache.features.datasets import dataset_kind, task_of
from reelcache.features.datasets.splitting import split_in_name
from reelcache.features.exchange import hdf5, tokens
from reelcache.features.exchange.halves import to_single
from reelcache.features.exchange.incoming import (
    Arrival,
    Cut,
    Incoming,
    StagePlan,
    feature_row,
    imported,
    read_videos,
)
from reelcache.features.exchange.outgoing import Export, blocks, integer_ids, split_rows, write_ids

_CHOICES, _TOKENS = 5, 37
_SAMPLED_QUESTIONS = 200
_OTHER_TEXT = Failure("its row in the imported file has the lengths of another text")
_CSV_HEADER = ["video", "question", "answer", "qid", "type"]


def read_video(file: h5py.File, annotations: Annotations) -> Incoming:
    if getattr(file["feat"], "ndim", 0) == 5:
        raise UsageError(
            f"{file.filename} holds feature maps or regions, which no model here reads."
        )
    array = hdf5.numbers(file, "feat", 3)
    width = array.shape[2]
    half = hdf5.read_facts(file, "widths").get("appearance", width / 2)
    if half not in range(1, width):
        raise UsageError(
            f"{file.filename}: {width} values do not halve into appearance and motion."
        )
    cuts: dict[str, Cut] = {
        "appearance": lambda row_CD: row_CD[:, None, : int(half)],
        "motion": lambda row_CD: row_CD[:, int(half) :],
    }
    return read_videos("nextqa", array, cuts, annotations)


def read_text(file: h5py.File, annotations: Annotations, tokenizer_name: str) -> Incoming:
    """Row i is the split's question i, which the sequences' lengths let us check."""
    path, array = Path(file.filename), hdf5.numbers(file, "feat", 4)
    questions = _questions_of(path, array, annotations)
    texts = [text for question in questions for text in question.texts]
    notes, tokenizer = [f"{path.name}: without a tokenizer, its order cannot be checked."], None
    if tokenizer_name != "none":
        notes, tokenizer = [], tokens.load_tokenizer(tokenizer_name, array.shape[2])
        _check_lengths(path, array, questions, tokenizer, tokenizer_name)

    def arrivals() -> Iterator[Arrival]:
        encodings = tokens.encodings(tokenizer, texts)
        for question, row_KLD in zip(
            questions, hdf5.read_rows(array, range(len(array))), strict=True
        ):
            lengths = tokens.lengths_before_zeros(row_KLD).tolist()
            tokenised = [
                tokens.retokenised(text, next(encodings)) if tokenizer else {}
                for text in question.texts
            ]
            rows = list(zip(question.texts, row_KLD, lengths, tokenised, strict=True))
            fits = not tokenizer or all(n in (0, len(own.get("tokens", ()))) for *_, n, own in rows)
            for text, values_LD, length, others in rows:
                row = feature_row(values_LD[:length], **others) if fits else _OTHER_TEXT
                yield Arrival("text", text.id, row)

    identity = imported("nextqa", features=(None, array.shape[3])) | {"spans": bool(tokenizer)}
    info = {"pooling": "first"} | hdf5.read_facts(file, "text")
    plan = StagePlan("text", identity, info, [text.id for text in texts])
    return Incoming(path, {"text": plan}, arrivals(), notes=notes)


def _questions_of(path: Path, array: h5py.Dataset, annotations: Annotations) -> list[Question]:
    sizes = Counter(question.split for question in annotations.questions.values())
    fitting = [split for split, size in sizes.items() if size == len(array)]
    split = split_in_name(path) or (fitting[0] if len(fitting) == 1 else None)
    if split not in fitting:
        have = some(f"{size:,} {name}" for name, size in sizes.items()) or "no"
        raise UsageError(
            f"{path} has {len(array):,} rows, and the source has {have} questions. The file has no "
            "ids, so it needs the very CSV that it was made from, and its split in its name."
        )
    questions = annotations.split(split)
    if any(len(question.choices) != array.shape[1] for question in questions):
        raise UsageError(f"{path} has {array.shape[1]} choices a row, and the source does not.")
    return questions


def _check_lengths(
    path: Path, array: h5py.Dataset, questions: list[Question], tokenizer: Any, name: str
) -> None:
    """Refuses a file in which most sampled lengths are not as tokenised."""

    def expected(some_questions: Sequence[Question]) -> Array:
        texts = [text for question in some_questions for text in question.texts]
        lengths = [len(encoding) for encoding in tokens.encodings(tokenizer, texts)]
        return np.reshape(lengths, (-1, array.shape[1]))

    sample = range(0, len(array), max(1, len(array) // _SAMPLED_QUESTIONS))
    stored_SK = np.array([tokens.lengths_before_zeros(hdf5.read(array, row)) for row in sample])
    equal_SK = stored_SK == expected([questions[row] for row in sample])
    if equal_SK.mean() >= 0.5:
        return
    anywhere = Counter(map(tuple, stored_SK)) & Counter(map(tuple, expected(questions)))
    if anywhere.total() / len(sample) - equal_SK.all(1).mean() > 0.5:
        raise UsageError(
            f"The rows of {path} fit the source's questions, but in another order. The file has no "
            "ids, so it needs the CSV with its rows as published, not sorted or shuffled."
        )
    raise UsageError(
        f"The lengths in {path} are not those of the source's texts under {name}. Give the very "
        "CSV that it was made from, and name its tokenizer with --tokenizer. `--tokenizer none` "
        "takes the rows unchecked."
    )


def write(export: Export) -> None:
    annotations = export.data.annotations
    if task_of(annotations.kind).videos == 2:
        raise UsageError("NExT-QA's layout has no place for pairs. Use --layout hcrn or zarr.")
    numbers = integer_ids(export)
    if not task_of(annotations.kind).has_text:
        _write_video(export, "all", list(annotations.media), numbers)
        return
    for split in dict.fromkeys(question.split for question in annotations.questions.values()):
        questions = annotations.split(split)
        _write_video(export, split, list(dict.fromkeys(q.media[0] for q in questions)), numbers)
        _write_questions(export, split, questions, numbers)
        if "text" in export.data:
            _write_text(export, split, questions)


def _write_video(export: Export, split: str, ids: list[str], numbers: dict[str, int]) -> None:
    appearance, motion = export.clips(("appearance", "motion"), count=16, frames=1)
    (clips, frames, width), (motion_clips, motion_width) = appearance.shape, motion.shape
    if clips != motion_clips:
        raise UsageError(
            f"NExT-QA's layout joins appearance and motion clip by clip, and they have {clips} and "
            f"{motion_clips} clips. Use --layout hcrn."
        )
    if not (ids := export.stored(ids, "appearance", "motion")):
        return
    facts = export.facts("appearance", "motion") | {"widths": {"appearance": width}}
    with hdf5.create_file(export.folder / "vid_feat" / f"app_mot_{split}.h5", facts) as file:
        write_ids(file, ids, numbers)
        array = file.create_dataset("feat", (len(ids), clips, width + motion_width), np.float32)
        for rows in blocks(f"{split} videos", len(ids), appearance.item_bytes):
            centres_BCD = appearance.batch(ids[rows])[:, :, frames // 2]
            array[rows] = to_single(np.concatenate([centres_BCD, motion.batch(ids[rows])], -1))


def _write_questions(
    export: Export, split: str, questions: list[Question], numbers: dict[str, int]
) -> None:
    """The text file has no ids, so the CSV that gives its order goes with it."""
    has_qids = dataset_kind(export.data.annotations.kind).is_published
    width = max(len(question.choices) for question in questions)
    rows = (
        [
            numbers[question.media[0]],
            question.text,
            question.label or (-1 if question.answer is None else question.answer),
            question.id.removeprefix(f"{question.media[0]}_") if has_qids else row,
            question.type,
            *question.choices,
        ]
        for row, question in enumerate(questions)
    )
    write_csv(
        export.folder / f"{split}.csv", [*_CSV_HEADER, *(f"a{i}" for i in range(width))], rows
    )


def _write_text(export: Export, split: str, questions: list[Question]) -> None:
    ids = [text.id for question in questions for text in question.texts]
    if any(len(question.choices) != _CHOICES for question in questions):
        export.notes.append(f"No {split} text is written: this layout needs five choices a row.")
        return
    if len(export.stored(ids, "text")) < len(ids):
        export.notes.append(f"No {split} text is written: this layout needs every row.")
        return
    text = export.data["text"]
    has_spans = "text.spans" in export.data
    shape = (_CHOICES, _TOKENS, text.shape[-1] or 0)
    path = export.folder / "qas_bert" / f"bert_ft_{split}.h5"
    with hdf5.create_file(path, export.facts("text")) as file:
        array = file.create_dataset("feat", (len(questions), *shape), np.float32)
        for rows in blocks(f"{split} text", len(questions), 2 * int(np.prod(shape))):
            block = ids[rows.start * _CHOICES : rows.stop * _CHOICES]
            padded_NLD = np.zeros((len(block), *shape[1:]), np.float32)
            for id, values_LD, padded_LD in zip(
                block, split_rows(text, block), padded_NLD, strict=True
            ):
                if len(values_LD) > _TOKENS and has_spans:
                    values_LD = _shortened(values_LD, export.data["text.spans"][id])
                padded_LD[: len(values_LD)] = to_single(values_LD[:_TOKENS])
            array[rows] = padded_NLD.reshape(-1, *shape)
    if cut := int((text.lengths(ids) > _TOKENS).sum()):
        export.notes.append(f"{cut:,} {split} sequences are cut to the layout's {_TOKENS} tokens.")


def _shortened(values_LD: Array, spans: Array) -> Array:
    """As BERT's tokenizer does, trim the longer of question and choice, so that both remain."""
    (question_start, question_end), (choice_start, choice_end) = spans.tolist()
    keep_L = np.ones(len(values_LD), bool)
    for _ in range(len(values_LD) - _TOKENS):
        if question_end - question_start > choice_end - choice_start:
            question_end -= 1
            keep_L[question_end] = False
        else:
            choice_end -= 1
            keep_L[choice_end] = False
    kept_LD: Array = values_LD[keep_L]
    return kept_LD
