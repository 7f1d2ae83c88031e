"""Causal-VidQA's layout: HDF5 arrays, with ids, lengths and tokens in pickles of plain data."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from reelcache.features.annotations import Annotations, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.pickles import (
    portable_array,
    read_id_list,
    read_pickle,
    write_pickle,
    write_pickled_dict,
)
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.datasets.causal_vidqa import CHOICES, ITEMS
from reelcache.features.exchange import hdf5, tokens
from reelcache.features.exchange.halves import to_single
from reelcache.features.exchange.incoming import (
    Arrival,
    Incoming,
    MediaIds,
    StagePlan,
    feature_row,
    imported,
    one_stage,
    read_videos,
)
from reelcache.features.exchange.outgoing import Export, split_rows, write_clips
from reelcache.features.store import Dataset


def matrix_of_edges(edges_E4: Array, offsets_L2: Array) -> Array:
    """Each token with itself, with the rest of its word, and with its word's head, both ways."""
    ranges_E22 = edges_E4.reshape(-1, 2, 2)
    starts_L, ends_L = offsets_L2.T
    within_E2L = (starts_L < ranges_E22[..., 1:]) & (ends_L > ranges_E22[..., :1])
    linked_LL = within_E2L[:, 0].T @ within_E2L.any(1)
    linked_LL |= linked_LL.T | np.eye(len(offsets_L2), dtype=bool)
    return np.asarray(linked_LL, np.uint8)


def edges_of_matrix(matrix_LL: Array, offsets_L2: Array) -> tuple[Array, int]:
    """An edge from each word to its head, and the number of links that fit no tree.

    A matrix does not say which end of a link is the head, so a tree hangs from its first word.
    """
    tokens_T = np.flatnonzero(offsets_L2[: min(matrix_LL.shape), 1])
    linked_TT = matrix_LL[tokens_T][:, tokens_T] != 0
    linked_TT |= linked_TT.T | np.eye(len(tokens_T), dtype=bool)
    starts_T, ends_T = offsets_L2[tokens_T].T
    # Pieces of one word touch, and have the same links.
    begins_word_T = np.ones(len(tokens_T), bool)
    begins_word_T[1:] = (starts_T[1:] != ends_T[:-1]) | (linked_TT[1:] != linked_TT[:-1]).any(1)
    ranges_W2 = np.stack([starts_T[begins_word_T], ends_T[np.roll(begins_word_T, -1)]], 1)
    links = np.argwhere(linked_TT[begins_word_T][:, begins_word_T]).tolist()

    neighbours: list[list[int]] = [[] for _ in ranges_W2]
    for word, other in links:
        neighbours[word].append(other)
    heads: dict[int, int] = {}
    for root in range(len(neighbours)):
        if root in heads:
            continue
        heads[root], tree = root, [root]
        for word in tree:
            children = [other for other in neighbours[word] if other not in heads]
            heads.update(dict.fromkeys(children, word))
            tree += children
    kept = sum(word != head for word, head in heads.items())
    heads_W = np.array([heads[word] for word in range(len(heads))], int)
    edges_W4 = np.concatenate([ranges_W2, ranges_W2[heads_W]], 1)
    return edges_W4, (len(links) - len(heads)) // 2 - kept


ORDER_FILE = "idx2vid.pkl"
LENGTHS_FILE = "text_seq_length.pkl"
TOKENS_FILE = "token_org.pkl"
GRAPHS_FILE = "bert_adj_dict.pkl"
COMPANIONS = (ORDER_FILE, LENGTHS_FILE, TOKENS_FILE, GRAPHS_FILE)
# A video's rows: its six questions alone, then each of them with each of its choices.
SEQUENCES = len(ITEMS) * (1 + CHOICES)
_NAME_BYTES = 32

Companions = Mapping[str, Path]  # where each pickle lies, if it is there


def read_video(file: h5py.File, annotations: Annotations, companions: Companions) -> Incoming:
    name = "resnet_features" if "resnet_features" in file else "resnext_features"
    array, order = hdf5.numbers(file, name, 3, 4), companions[ORDER_FILE]
    if not order.exists():
        raise UsageError(f"{file.filename} has no ids. Put its {ORDER_FILE} beside it.")
    names = read_id_list(order)
    if len(names) != len(array):
        raise UsageError(
            f"{file.filename} has {len(array):,} rows, but {order} lists {len(names):,} videos."
        )
    return read_videos("causal-vidqa", array, one_stage(array), annotations, names)


def read_tags(file: h5py.File, annotations: Annotations) -> Incoming:
    path, names = Path(file.filename), list(file)
    joined, ignored = MediaIds(annotations).join(path, names)
    groups = {id: names[row] for row, id in joined}
    example = next((file[name] for name in groups.values() if len(file[name])), None)
    width = hdf5.numbers(example, next(iter(example)), 1, 2).size if example else 0

    def arrivals() -> Iterator[Arrival]:
        for id in annotations.media:
            group = file[groups[id]] if id in groups else None
            yield Arrival("tags", id, _tags(group, width) if group else Absent("it has no tags"))

    identity = imported("causal-vidqa", features=(None, width))
    plan = StagePlan("media", identity, hdf5.read_facts(file, "tags"), list(groups))
    return Incoming(path, {"tags": plan}, arrivals(), ignored)


def _tags(group: h5py.Group, width: int) -> Row | Absent | Failure:
    if not isinstance(group, h5py.Group):
        return Failure("its entry in the imported file is not a group of tags")
    vectors = {name: np.ravel(hdf5.read(hdf5.numbers(group, name, 1, 2))) for name in group}
    if any(len(vector) != width for vector in vectors.values()):
        return Failure(f"its tags are not all {width} wide, as the file's first is")
    if any(len(name.encode()) > _NAME_BYTES for name in vectors):
        return Failure(f"a tag's name is longer than {_NAME_BYTES} bytes")
    if not vectors:
        return Absent("it has no tags")
    # Left out, a tag of zeros is counted as unknown rather than served.
    vectors = {name: vector for name, vector in vectors.items() if vector.any()} or vectors
    names_T = np.array([name.encode() for name in vectors], f"S{_NAME_BYTES}")
    return feature_row(np.stack(list(vectors.values())), names=names_T[:, None].view(np.uint8))


def holds_text_of(annotations: Annotations) -> bool:
    """The layout has room for six questions a video, `<video>_0` to `_5`, of five choices each."""
    ids = {f"{video}_{index}" for video in annotations.media for index in range(len(ITEMS))}
    questions = annotations.questions
    return ids == questions.keys() and all(len(q.choices) == CHOICES for q in questions.values())


def read_text(file: h5py.File, annotations: Annotations, companions: Companions) -> Incoming:
    path, names = Path(file.filename), list(file)
    if not holds_text_of(annotations):
        raise UsageError(f"{path} holds Causal-VidQA's text, and the source is not Causal-VidQA.")
    joined, ignored = MediaIds(annotations).join(path, names)
    videos = {id: names[row] for row, id in joined}
    width = hdf5.numbers(file, names[joined[0][0]], 3).shape[2]
    lengths, spellings = _Table(companions[LENGTHS_FILE]), _Table(companions[TOKENS_FILE])
    adjacency = _Table(companions[GRAPHS_FILE]) if spellings else None

    def arrivals() -> Iterator[Arrival]:
        loose_links = 0
        for id, name in videos.items():
            values_SLD = hdf5.read(hdf5.numbers(file, name, 3))
            if values_SLD.shape[::2] != (SEQUENCES, width):
                raise UsageError(
                    f"{path}: {name} has shape {values_SLD.shape}, not (36, length, {width})."
                )
            counts = (
                lengths.entry(name, lambda entry: [max(int(count), 0) for count in _listed(entry)])
                if lengths
                else tokens.lengths_before_zeros(values_SLD)
            )
            words = spellings.entry(name, _token_lists) if spellings else None
            matrices = adjacency.entry(name, _matrices) if adjacency else None
            for row, text in enumerate(_texts(annotations, id), len(ITEMS)):
                values_LD = values_SLD[row, : counts[row]]
                found = tokens.aligned(text, _fitted(words[row], len(values_LD))) if words else {}
                if found is None:
                    failure = Failure(f"its tokens in {TOKENS_FILE} spell another text")
                    yield from (Arrival(stage, text.id, failure) for stage in stages)
                    continue
                yield Arrival("text", text.id, feature_row(values_LD, **found))
                if matrices:
                    edges, left_out = edges_of_matrix(matrices[row], found["offsets"])
                    loose_links += left_out
                    yield Arrival("parses", text.id, {"edges": edges})
        if loose_links:
            notes.append(f"{GRAPHS_FILE}: {loose_links:,} links close a cycle, and are left out.")

    ids = [text.id for id in videos for text in _texts(annotations, id)]
    identity = imported("causal-vidqa", features=(None, width)) | {"spans": bool(spellings)}
    info = {"pooling": "first"} | hdf5.read_facts(file, "text")
    stages = {"text": StagePlan("text", identity, info, ids)}
    if adjacency:
        stages["parses"] = StagePlan("text", imported("causal-vidqa", edges=(None, 4)), {}, ids)
    notes = [] if spellings else [f"Without {TOKENS_FILE}, the text's spans and tags are unknown."]
    return Incoming(path, stages, arrivals(), ignored, notes)


class _Table:
    """A pickled dict with 36 entries for each video. False if the file is not there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: Mapping[str, Any] = read_pickle(path) if path.exists() else {}

    def __bool__(self) -> bool:
        return self._path.exists()

    def entry(self, video: str, parse: Callable[[Any], list[Any]]) -> list[Any]:
        try:
            parsed = parse(self._entries[video])
        except (LookupError, TypeError, ValueError):
            parsed = []
        if len(parsed) != SEQUENCES:
            raise UsageError(f"{self._path} lacks the 36 entries of {video}, or has another form.")
        return parsed


def _listed(entry: Any) -> list[Any]:
    return list(entry if isinstance(entry, list | tuple) else np.asarray(entry))


def _token_lists(entry: Any) -> list[list[str]]:
    return [[str(token) for token in sequence] for sequence in entry[0]]


def _matrices(entry: Any) -> list[Array]:
    matrices = [np.asarray(matrix) for matrix in _listed(entry)]
    return [matrix for matrix in matrices if matrix.ndim == 2 and matrix.dtype.kind in "biuf"]


def _fitted(words: list[str], length: int) -> list[str]:
    return words[:length] + ["[PAD]"] * (length - len(words))


def _texts(annotations: Annotations, video: str) -> Iterator[Text]:
    for index in range(len(ITEMS)):
        yield from annotations.questions[f"{video}_{index}"].texts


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
    write_pickle(folder / ORDER_FILE, ids)
    if not holds_text_of(data.annotations):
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
    whole = set(export.stored((text.id for id in ids for text in _stored_texts(data, id)), *stages))
    ids = [id for id in ids if all(text.id in whole for text in _stored_texts(data, id))]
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
    write_pickle(folder / LENGTHS_FILE, lengths)
    write_pickled_dict(folder / TOKENS_FILE, ((id, _tokens(data, id)) for id in ids))
    write_pickled_dict(folder / GRAPHS_FILE, ((id, _graphs(data, id)) for id in ids))
    if "parses" not in data:
        export.notes.append("The dataset has no parses, so each token is linked only to itself.")


def _stored_texts(data: Dataset, video: str) -> list[Text]:
    questions = data.annotations.questions
    return [text for index in range(len(ITEMS)) for text in questions[f"{video}_{index}"].texts]


def _question_lengths(data: Dataset, texts: list[Text]) -> list[int]:
    """Up to the first token of the choice, in the sequence where that comes earliest."""
    starts_N = data["text.spans"].batch(text.id for text in texts)[:, 1, 0]
    return [int(length) for length in starts_N.reshape(-1, CHOICES).min(1)]


def _feature_rows(data: Dataset, video: str) -> list[Array]:
    """No question is stored alone, so its row is the mean of its five copies."""
    texts = _stored_texts(data, video)
    rows = [to_single(row) for row in split_rows(data["text"], [text.id for text in texts])]
    questions = [
        np.mean([row[:length] for row in rows[item * CHOICES : (item + 1) * CHOICES]], axis=0)
        for item, length in enumerate(_question_lengths(data, texts))
    ]
    return questions + rows


def _sequences(data: Dataset, video: str) -> Iterator[_Sequence]:
    texts = _stored_texts(data, video)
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
    ids = [text.id for text in _stored_texts(data, video)]
    edges = dict(zip(ids, split_rows(data["parses"], ids), strict=True)) if "parses" in data else {}
    return [
        portable_array(matrix_of_edges(edges.get(text.id, np.zeros(0)), offsets_L2))
        for text, offsets_L2, _ in _sequences(data, video)
    ]
