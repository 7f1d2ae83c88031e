"""Reads Causal-VidQA's layout: HDF5 arrays, with their ids, lengths and tokens in pickles."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from reelcache.features.annotations import Annotations, Text
from reelcache.features.common.errors import UsageError
from reelcache.features.common.pickles import read_id_list, read_pickle
from reelcache.features.common.rows import Absent, Array, Failure, Row
from reelcache.features.datasets.causal_vidqa import CHOICES, ITEMS
from reelcache.features.exchange import graphs, hdf5, tokens
from reelcache.features.exchange.incoming import (
    Arrival,
    Incoming,
    MediaIds,
    StagePlan,
    feature_row,
    imported,
)
from reelcache.features.exchange.videos import one_stage, read_videos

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
                    edges, left_out = graphs.edges_of_matrix(matrices[row], found["offsets"])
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
