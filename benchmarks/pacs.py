"""CF-PACR at PACS's size and widths, on generated features, against a plain DataLoader loop."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import Comparison, compare
from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.training import train_model
from reelcache.train.loop.schedule import epoch_batches, seed_epoch
from reelcache.train.runs.folder import Run

_SIZES = {"train": (1224, 11044), "val": (150, 1192), "test": (152, 1164)}  # objects, questions
_SHAPES = {"image": (768,), "motion": (8, 2048), "audio": (768,)}
_TEXTS, _TEXT_SHAPE = 1682, (16, 1024)
_WIDTH, _BATCH = 256, 16
_EPOCHS = 6  # the paper's 30 would take minutes on a CPU


def _write(store: Path, shrink: int) -> None:
    rng = np.random.default_rng(0)
    media: dict[str, Media] = {}
    questions = {}
    for split, (objects, rows) in _SIZES.items():
        ids = [f"object{len(media) + number:04d}" for number in range(objects // shrink)]
        media |= {id: Media(id) for id in ids}
        for row in range(rows // shrink):
            pair = tuple(ids[number] for number in rng.choice(len(ids), 2, replace=False))
            id, text = f"{'_'.join(pair)}/{row}", str(rng.integers(_TEXTS))
            questions[id] = Question(id, split, text, pair, (), int(rng.integers(2)), "qa")
    texts_NLD = rng.standard_normal((_TEXTS, *_TEXT_SHAPE), np.float32).astype(np.float16)
    with DatasetWriter(
        Store.create(store), "pacs", Annotations("pacs", media, questions)
    ) as writer:
        for stage, shape in _SHAPES.items():
            writer.add_stage(stage, {"generated": stage})
            for id in media:
                writer.add(stage, id, {"features": rng.standard_normal(shape).astype(np.float16)})
        writer.add_stage("text", {"generated": "text"}, "text")
        for id, question in questions.items():
            writer.add("text", id, {"features": texts_NLD[int(question.text)]})


class _PlainRows(Dataset[tuple[Tensor, Tensor, Tensor, int]]):
    """Pooled, standardised float32 vectors in memory."""

    def __init__(self, rows: list[Question], vectors: dict[str, dict[str, Tensor]]) -> None:
        self.rows, self.vectors = rows, vectors

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor, Tensor, int]:
        row = self.rows[number]
        seen, heard = (
            torch.stack(
                [torch.cat([self.vectors[stage][id] for stage in stages]) for id in row.media]
            )
            for stages in (("image", "motion"), ("audio",))
        )
        return self.vectors["text"][row.id], seen, heard, row.answer or 0


def _plain_vectors(store: Path) -> tuple[Annotations, dict[str, dict[str, Tensor]]]:
    data = Store.open(store).dataset("pacs")
    training, vectors = data.annotations.split("train"), {}
    for stage in data.stages:
        ids = data[stage].ids
        if stage == "text":
            table_ND = torch.from_numpy(np.stack([data[stage][id][0].copy() for id in ids])).float()
            used = [question.id for question in training]
        else:
            stored = torch.from_numpy(data[stage].batch(ids)).float()
            table_ND = stored.reshape(len(ids), -1, stored.shape[-1]).mean(1)
            used = [id for question in training for id in question.media]
        numbers = {id: number for number, id in enumerate(ids)}
        variance_D, mean_D = torch.var_mean(table_ND[[numbers[id] for id in used]], 0, correction=0)
        vectors[stage] = dict(zip(ids, (table_ND - mean_D) / variance_D.mean().sqrt(), strict=True))
    return data.annotations, vectors


class _PlainBranch(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.object = nn.Sequential(nn.Linear(width, _WIDTH), nn.ReLU(), nn.Dropout(dropout))
        self.question = nn.Linear(_TEXT_SHAPE[-1], _WIDTH)
        self.out = nn.Linear(_WIDTH, 1)

    def forward(self, question_BD: Tensor, objects_B2D: Tensor) -> Tensor:
        hidden_B2H = self.object(objects_B2D) * self.question(question_BD)[:, None]
        scores_B2: Tensor = self.out(hidden_B2H).squeeze(-1)
        return scores_B2


def _plain_loop(store: Path, out: Path, epochs: int, device: str) -> list[float]:
    """Trains with our seeds, validates each epoch and keeps the best. Returns each epoch's loss."""
    annotations, vectors = _plain_vectors(store)
    train, val = (_PlainRows(annotations.split(name), vectors) for name in ("train", "val"))
    torch.manual_seed(0)
    branches = nn.ModuleList(_PlainBranch(width, 0.2) for width in (2816, 3584)).to(device)
    d = nn.Parameter(torch.zeros(1, device=device))
    optimizer = torch.optim.AdamW([*branches.parameters(), d], 1e-3, weight_decay=1e-4, fused=True)

    def logits(batch: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        question, seen, heard, answer = (tensor.to(device, non_blocking=True) for tensor in batch)
        visual = branches[0](question, seen)
        return visual, branches[1](question, torch.cat([seen, heard], -1)), answer

    means, best = [], -1.0
    for epoch in range(epochs):
        order = [rows.tolist() for rows in epoch_batches(len(train), _BATCH, seed_epoch(0, epoch))]
        loader = DataLoader(
            train, batch_sampler=order, generator=torch.Generator(), pin_memory=device != "cpu"
        )
        branches.train()
        total = torch.zeros((), device=device)
        for batch in loader:
            visual, audiovisual, answer = logits(batch)
            factual = F.logsigmoid(visual + audiovisual)
            log_p = factual.detach().log_softmax(-1)
            log_q = F.logsigmoid(visual.detach() + d).log_softmax(-1)
            loss = F.cross_entropy(factual, answer) + F.cross_entropy(
                F.logsigmoid(visual + d), answer
            )
            loss = loss + F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        means.append(total.item() / len(order))
        branches.eval()
        with torch.no_grad():
            outputs = [logits(batch) for batch in DataLoader(val, 256)]
        right = sum(((v + m).argmax(1) == answer).sum().item() for v, m, answer in outputs)
        if right > best:
            best = right
            torch.save(branches.state_dict(), out)
    return means


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    epochs = 3 if quick else _EPOCHS
    settings = {"epochs": epochs, "select_split": "val", "device": device}
    settings |= {"form": "paper", "probe": False}  # the work that the plain loop does
    is_exact = quick and device == "cpu"
    settings |= {"precision": "float32"} if is_exact else {}
    with tempfile.TemporaryDirectory() as scratch:
        store, folders = Path(scratch, "store"), []
        _write(store, 20 if quick else 1)

        def ours() -> list[float]:
            folders.append(Path(tempfile.mkdtemp(dir=scratch)))
            train_model(
                "cfpacr+late-fusion", store, "pacs", folders[-1], settings=settings, report=False
            )
            return [epoch["loss"] for epoch in Run.open(folders[-1]).history]

        def agree(expected: list[float], found: list[float]) -> None:
            # Rounding differences grow over thousands of steps, and the default may be bfloat16.
            np.testing.assert_allclose(found[0], expected[0], rtol=1e-3 if is_exact else 0.05)
            np.testing.assert_allclose(found, expected, rtol=0.01 if is_exact else 0.3)

        comparison = compare(
            f"CF-PACR, {epochs} epochs at PACS's size, from the store to scores",
            "a DataLoader loop with fused Adam",
            lambda: _plain_loop(store, Path(scratch, "best.pt"), epochs, device),
            ours,
            agree,
            repeats=1,
        )
        history = Run.open(folders[-1]).history
        waited = sum(e["data_wait_seconds"] for e in history) / sum(e["seconds"] for e in history)
        yield replace(comparison, note=f"data wait {waited:.1%}")
