"""Tells the layouts apart by what their files hold."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import h5py

from reelcache.features.annotations import Source
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.datasets import split_by_content
from reelcache.features.exchange import captions, causal_vidqa, hcrn, hdf5, nextqa, npy
from reelcache.features.exchange.incoming import Incoming
from reelcache.features.exchange.outgoing import Export

_WRITERS = {
    "nextqa": nextqa,
    "hcrn": hcrn,
    "causal-vidqa": causal_vidqa,
    "npy": npy,
    "csv": captions,
}
# Published beside the features, so `import SOURCE folder/*` names them too.
_WORD_TABLES = (
    "vocab.pkl",
    "qa_vocab.pkl",
    "glove_adj_dict.pkl",
    "glove_embed.npy",
    "glove.840B.300d.npy",
)


def write_layout(layout: str, export: Export) -> None:
    if layout == "zarr":
        from reelcache.features.exchange import zarr_arrays  # zarr is slow to import

        zarr_arrays.write(export)
    elif layout in _WRITERS:
        _WRITERS[layout].write(export)
    else:
        raise unknown("layout", layout, [*_WRITERS, "zarr"])


def open_files(
    paths: Sequence[Path], source: Source, tokenizer: str, stack: ExitStack
) -> list[Incoming]:
    """Check and join each file, and those below each folder. They stay open in `stack`."""
    companions = {path.name: path for path in paths if path.name in causal_vidqa.COMPANIONS}
    opened = []
    for path in dict.fromkeys(file for named in paths for file in feature_files(named)):
        if path.is_dir():
            from reelcache.features.exchange import zarr_arrays

            opened.append(zarr_arrays.read(path, source.annotations))
            continue
        file = stack.enter_context(hdf5.open_file(path))
        beside = {name: path.with_name(name) for name in causal_vidqa.COMPANIONS} | companions
        if len(file) or path.name != "ROI_text.h5":  # an export without tags has an empty one
            opened.append(_read_hdf5(file, source, tokenizer, beside))
    if paths and not opened:
        raise UsageError(
            "No features were named. Give the .h5, .srt or .vtt files, or their folder."
        )
    return opened


def feature_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"There is no file or folder {path}.")
    if path.name in (*causal_vidqa.COMPANIONS, *_WORD_TABLES):
        return []
    if not path.is_dir() or (path / "zarr.json").is_file():
        return [path]
    found = (file for pattern in ("*", "*/*", "*/*/*") for file in sorted(path.glob(pattern)))
    return [file for file in found if file.suffix in (".h5", ".hdf5") and file.name[0] != "."]


def _read_hdf5(
    file: h5py.File, source: Source, tokenizer: str, companions: dict[str, Path]
) -> Incoming:
    annotations = source.annotations
    if "feat" in file:
        if "ids" in file:
            return nextqa.read_video(file, annotations)
        if getattr(file["feat"], "ndim", 0) == 3:
            raise UsageError(f"{file.filename} has no ids, so its videos cannot be told apart.")
        return nextqa.read_text(file, split_by_content(source, None).annotations, tokenizer)
    if "resnet_features" in file or "resnext_features" in file:
        if "ids" in file:
            return hcrn.read(file, annotations)
        return causal_vidqa.read_video(file, annotations, companions)
    first = file.get(next(iter(file), "none"))
    if isinstance(first, h5py.Group):
        return causal_vidqa.read_tags(file, annotations)
    if getattr(first, "ndim", 0) == 3 and len(first) == causal_vidqa.SEQUENCES:
        return causal_vidqa.read_text(file, annotations, companions)
    raise UsageError(
        f"{file.filename} holds {some(file) or 'nothing'}, which is none of the layouts of "
        "NExT-QA, HCRN and Causal-VidQA."
    )
