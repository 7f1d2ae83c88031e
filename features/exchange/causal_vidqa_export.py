"""Writes Causal-VidQA's layout. Its loader demands pickles, which here hold plain data alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reelcache.features.annotations import Text
from reelcache.features.common.pickles import portable_array, write_pickle, write_pickled_dict
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Array
from reelcache.features.datasets.causal_vidqa import CHOICES, ITEMS
from reelcache.features.exchange import causal_vidqa, graphs, hdf5
from reelcache.features.exchange.halves import to_single
from reelcache.features.exchange.outgoing import Export, split_rows, write_clips
from reelcache.features.store import Dataset


class _Sequence(NamedTuple):
    """One of a video's 36 rows. A question alone is the start of its first choice's sequence."""

    text: Text
    offsets_L2: Array
    is_question: bool


def write(export: Export) -> None:
    data, folder = export.data, export.folder / "visual_feature"
    stages = ("appearance", "motion")
    features = export.clips(stages, count=8, frames=16)
    ids = export.stored(data.annotations.media, *stages)
    for stage, clips in zip(stages, features, strict=True):
        with hdf5.create_file(folder / f"{stage}_feat.h5", export.facts(stage)) as file:
            write_clips(file, "resnet_features", clips, ids)
    write_pickle(folder / causal_vidqa.ORDER_FILE, ids)
    if not causal_vidqa.holds_text_of(data.annotations):
        return
    _write_tags(export, ids)
    if "text.spans" in data and "text.offsets" in data:
        _write_text(export, ids)
    elif "text" in data:
        export.notes.append("No text is written: this layout needs the spans, which it lacks.")


def _write_tags(export: Export, ids: list[str]) -> None:
    """The loader opens this file even if there are no tags."""
    data = export.data
    with hdf5.create_file(export.folder / "visual_feature" / "ROI_text.h5", {}) as file:
        keys = data.keys("tags") if "tags" in data else {}
        for id in ids:
            if id in keys and keys[id] not in data.rows("tags").absent:
                group = file.create_group(id)
                for name, vector in zip(data["tags.names"][id], data["tags"][id], strict=True):
                    group[name.tobytes().rstrip(b"\0").decode()] = to_single(vector)


def _write_text(export: Export, ids: list[str]) -> None:
    data, folder = export.data, export.folder / "text_feature"
    stages = ["text", "parses"] if "parses" in data else ["text"]
    whole = set(export.stored((text.id for id in ids for text in _texts(data, id)), *stages))
    ids = [id for id in ids if all(text.id in whole for text in _texts(data, id))]
    lengths = {}
    with (
        hdf5.create_file(folder / "text_seq.h5", export.facts("text")) as file,
        progress("text", len(ids), "videos") as advance,
    ):
        for id in ids:
            rows = _feature_rows(data, id)
            lengths[id] = [len(row) for row in rows]
            padded_SLD = np.zeros((len(rows), max(lengths[id]), rows[0].shape[1]), np.float32)
            for row_LD, padded_LD in zip(rows, padded_SLD, strict=True):
                padded_LD[: len(row_LD)] = row_LD
            file[id] = padded_SLD
            advance()
    write_pickle(folder / causal_vidqa.LENGTHS_FILE, lengths)
    write_pickled_dict(folder / causal_vidqa.TOKENS_FILE, ((id, _tokens(data, id)) for id in ids))
    write_pickled_dict(folder / causal_vidqa.GRAPHS_FILE, ((id, _graphs(data, id)) for id in ids))
    if "parses" not in data:
        export.notes.append("The dataset has no parses, so each token is linked only to itself.")


def _texts(data: Dataset, video: str) -> list[Text]:
    questions = data.annotations.questions
    return [text for index in range(len(ITEMS)) for text in questions[f"{video}_{index}"].texts]


def _question_lengths(data: Dataset, texts: list[Text]) -> list[int]:
    """Up to the first token of the choice, in the sequence where that comes earliest."""
    starts_N = data["text.spans"].batch(text.id for text in texts)[:, 1, 0]
    return [int(length) for length in starts_N.reshape(-1, CHOICES).min(1)]


def _feature_rows(data: Dataset, video: str) -> list[Array]:
    """No question is stored alone, so its row is the mean of its five copies."""
    texts = _texts(data, video)
    rows = [to_single(row) for row in split_rows(data["text"], [text.id for text in texts])]
    questions = [
        np.mean([row[:length] for row in rows[item * CHOICES : (item + 1) * CHOICES]], axis=0)
        for item, length in enumerate(_question_lengths(data, texts))
    ]
    return questions + rows


def _sequences(data: Dataset, video: str) -> Iterator[_Sequence]:
    texts = _texts(data, video)
    offsets = split_rows(data["text.offsets"], [text.id for text in texts])
    for item, length in enumerate(_question_lengths(data, texts)):
        yield _Sequence(texts[item * CHOICES], offsets[item * CHOICES][:length], True)
    for text, offsets_L2 in zip(texts, offsets, strict=True):
        yield _Sequence(text, offsets_L2, False)


def _tokens(data: Dataset, video: str) -> tuple[list[list[str]], list[str]]:
    token_lists, originals = [], []
    for text, offsets_L2, is_question in _sequences(data, video):
        joined = text.joined
        token_lists.append(
            [
                joined[start:end] or ("[SEP]" if position else "[CLS]")
                for position, (start, end) in enumerate(offsets_L2.tolist())
            ]
        )
        originals.append(text.question if is_question else joined)
    return token_lists, originals


def _graphs(data: Dataset, video: str) -> list[object]:
    ids = [text.id for text in _texts(data, video)]
    edges = dict(zip(ids, split_rows(data["parses"], ids), strict=True)) if "parses" in data else {}
    return [
        portable_array(graphs.matrix_of_edges(edges.get(text.id, np.zeros(0)), offsets_L2))
        for text, offsets_L2, _ in _sequences(data, video)
    ]
