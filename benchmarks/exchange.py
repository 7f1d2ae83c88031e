"""import, export, score and the reading of sources, on generated files."""

import csv
import json
import os
import pickle
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import torch
import transformers

import reelcache
from benchmarks.harness import Comparison, command, compare, measure
from reelcache.features.datasets import read_questions, read_source
from reelcache.features.datasets.causal_vidqa import ITEMS

WORDS = [f"w{n}" for n in range(2000)]
_serial = count()


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    shrink = 20 if quick else 1
    if device != "cpu":
        return
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_encoder(root / "bert", layers=1 if quick else 6)
        yield from sources(root, shrink)
        for videos in (4,) if quick else (4, 300):
            yield from video_files(root / f"hcrn-{videos}", videos)
        yield from text_files(root / "text", root / "bert", 500 // shrink)


def fresh(folder: Path) -> Path:
    return folder / f"out-{next(_serial)}"


def write_nextqa(folder: Path, per_video: int = 9, **sizes: int) -> Path:
    """Questions and choices of about NExT-QA's lengths: 12 and 3 words."""
    rng, serial = np.random.default_rng(0), count()
    folder.mkdir(parents=True)
    for split, size in sizes.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(
                ["video", "question", "answer", "qid", "type", *(f"a{k}" for k in range(5))]
            )
            for lengths in rng.integers(
                [4, 1, 1, 1, 1, 1], [21, 6, 6, 6, 6, 6], (size, 6)
            ).tolist():
                n = next(serial)
                text, *choices = (
                    " ".join(WORDS[n * k % 1900 :][:m]) for k, m in enumerate(lengths, 1)
                )
                writer.writerow([n // per_video, text, n % 5, n % per_video, "CW", *choices])
    return folder


def write_encoder(folder: Path, layers: int) -> None:
    """all-MiniLM-L6-v2's shape with seeded weights, and no dropout, so that two runs can agree."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = transformers.BertConfig(
        hidden_size=384,
        num_hidden_layers=layers,
        intermediate_size=1536,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    transformers.BertModel(config).save_pretrained(folder)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)}).save_pretrained(folder)


def sources(root: Path, shrink: int) -> Iterator[Comparison]:
    nextqa = write_nextqa(root / "nextqa", train=34_132 // shrink, val=4996, test=8564 // shrink)
    questions = read_questions(nextqa).annotations.questions
    yield measure(f"Read NExT-QA, {len(questions):,} questions", partial(read_source, nextqa), 3)
    predictions = root / "predictions.json"
    predictions.write_text(json.dumps({id: 0 for id, q in questions.items() if q.split == "val"}))
    score = partial(command, "score", nextqa, predictions)
    yield measure("`score` on 4,996 questions, whole command", score, 3)

    own, rows = root / "own.csv", 100_000 // shrink
    lines = (f"{n // 4}.mp4,What is {n}?,a cup,a key,a hat,{n % 3}\n" for n in range(rows))
    own.write_text("video,question,a0,a1,a2,answer\n" + "".join(lines))
    yield measure(f"Read and split one's own CSV, {rows:,} rows", partial(read_questions, own))

    causal = write_causal_vidqa(root / "causal", 5400 // shrink)
    yield measure(f"Read Causal-VidQA, {5400 // shrink:,} videos", partial(read_questions, causal))

    clips, files = root / "clips", 270_000 // shrink
    for n in range(files):
        if n % 1000 == 0:
            (clips / f"{n // 1000}").mkdir(parents=True)
        os.close(os.open(f"{clips}/{n // 1000}/{n}.mp4", os.O_CREAT))

    def globbed() -> list[str]:
        return sorted(str(p.relative_to(clips)) for p in clips.rglob("*.mp4") if p.is_file())

    def listed() -> list[str]:
        return list(read_source(clips).files)

    work = f"List a media folder, {files:,} files"
    yield compare(work, "Path.rglob", globbed, listed, np.testing.assert_array_equal, repeats=1)


def write_causal_vidqa(folder: Path, videos: int) -> Path:
    ids = [f"video_{n:06}" for n in range(videos)]
    (folder / "split").mkdir(parents=True)
    (folder / "split" / "train.pkl").write_bytes(pickle.dumps(ids))
    fields = ("answer", "reason")
    text = {"question": " ".join(WORDS[:9])} | dict.fromkeys(fields, [" ".join(WORDS[:9])] * 5)
    for id in ids:
        (folder / "QA" / id).mkdir(parents=True)
        for name, section in (("text", text), ("answer", dict.fromkeys(fields, 0))):
            document = {item.section: section for item in ITEMS}
            (folder / "QA" / id / f"{name}.json").write_text(json.dumps(document))
    return folder


def plain_copy(source: Path, name: str, target: Path, dtype: type) -> Path:
    """Row by row into another type. Like an import, a float16 copy is checked and made durable."""
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        rows, is_import = old[name], dtype is np.float16
        checksums = {"chunks": (1, *rows.shape[1:]), "fletcher32": True} if is_import else {}
        copy = new.create_dataset(name, rows.shape, dtype, **checksums)
        for index, row in enumerate(rows):
            assert not is_import or (row.any() and np.isfinite(row).all())
            copy[index] = row.astype(dtype)
    if is_import:
        with target.open("rb") as file:
            os.fsync(file.fileno())
    return target


def last_row(path: Path, name: str) -> np.ndarray:
    with h5py.File(path) as file:
        return np.asarray(file[name][-1])


def video_files(root: Path, videos: int) -> Iterator[Comparison]:
    source, name = write_nextqa(root, per_video=1, val=videos), "resnet_features"
    file, rng = root / "appearance.h5", np.random.default_rng(0)
    with h5py.File(file, "w") as h5:
        h5["ids"] = np.arange(videos)
        array = h5.create_dataset(name, (videos, 8, 16, 2048), np.float32)
        for row in range(videos):  # pooled ReLU outputs: mostly small, and some exactly zero
            array[row] = np.maximum(rng.standard_normal(array.shape[1:], np.float32) * 0.3 + 0.4, 0)
    halves, store = fresh(root), fresh(root)
    size = f"{videos:,} videos ({file.stat().st_size / 1e6:,.0f} MB)"

    def imported() -> Path:
        nonlocal store
        reelcache.import_features(source, file, store := fresh(root), "d")
        return store

    def import_agrees(copy: Path, store: Path) -> None:
        stored = reelcache.open(store).dataset("d")["appearance"][str(videos - 1)]
        np.testing.assert_array_equal(stored, last_row(copy, name))

    def exported(layout: str = "hcrn") -> Path:
        return Path(reelcache.export_features(store, "d", layout, fresh(root))["files"][0])

    def export_agrees(copy: Path, export: Path) -> None:
        np.testing.assert_array_equal(last_row(export, name), last_row(copy, name))
        export.unlink()

    to_halves = partial(plain_copy, file, name, halves, np.float16)
    yield compare(f"`import` HCRN, {size}", "h5py to float16", to_halves, imported, import_agrees)
    to_singles = partial(plain_copy, halves, name, fresh(root), np.float32)
    yield compare(f"`export` HCRN, {size}", "h5py to float32", to_singles, exported, export_agrees)
    yield measure(f"`export` zarr, {videos:,} videos", partial(exported, "zarr"), 3)


def text_files(root: Path, tokenizer: Path, rows: int) -> Iterator[Comparison]:
    source, file = write_nextqa(root, val=rows), root / "bert_ft_val.h5"
    questions, rng = read_questions(source).annotations.split("val"), np.random.default_rng(0)
    with h5py.File(file, "w") as h5:
        array = h5.create_dataset("feat", (rows, 5, 37, 768), np.float32)
        for row, question in enumerate(questions):
            real_KL = np.arange(37) < [[len(text.joined.split()) + 3] for text in question.texts]
            array[row] = rng.standard_normal(array.shape[1:], np.float32) * real_KL[..., None]

    def imported() -> Path:
        reelcache.import_features(source, file, store := fresh(root), "d", tokenizer=tokenizer)
        return store

    def agree(copy: Path, store: Path) -> None:
        stored = reelcache.open(store).dataset("d")["text"][questions[-1].texts[0].id]
        np.testing.assert_array_equal(stored, last_row(copy, "feat")[0, : len(stored)])

    work = f"`import` NExT-QA's BERT features, {rows:,} questions"
    baseline = partial(plain_copy, file, "feat", fresh(root), np.float16)
    yield compare(work, "h5py to float16, without spans", baseline, imported, agree)
