"""NExT-QA's questions, with a stand-in for its videos: a model-written caption and action label.

The data folder holds nextqa/ (val.csv, test.csv), nextqa-open/ (train.csv, val.csv) and
nextqa-captions/captions.csv. `appearance` is the caption's embedding, and `motion` the action's.
"""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from reelcache.features.annotations import Annotations, Media, Question
from reelcache.features.captions import Caption, captions_to_row
from reelcache.features.datasets import read_questions
from reelcache.features.store import DatasetWriter, Store
from reelcache.features.weights.library import Library
from reelcache.features.weights.transformers_files import load_text_model, locate_text_model
from reelcache.pipelines.extraction.command import extract_features

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_NEIGHBOURS = 50  # as in NExT-QA, wrong choices are the answers to this many similar questions
_SAME_ANSWER = 0.7  # a cosine above which an answer may be right too


class StandIn:
    """Writes each dataset into `work`/store when it is first asked for."""

    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work, self.store = data, work, work / "store"
        with (data / "nextqa-captions/captions.csv").open(encoding="utf-8") as file:
            self.described = {r["video"]: (r["caption"], r["action"]) for r in csv.DictReader(file)}

    @cached_property
    def choices(self) -> Annotations:
        """The test questions train, which is not the standard split."""
        found = read_questions(self.data / "nextqa").annotations
        renamed = {
            id: question._replace(split="train") if question.split == "test" else question
            for id, question in found.questions.items()
        }
        return replace(found, questions=renamed)

    def write(self, name: str) -> None:
        """One of `choices`, `more-choices` (with NExT-OE's training questions) and `open`.

        `own` is `choices` as one's own table, with the `light` recipe's `text` stage. `open-text`
        adds each question's embedding as `text`, and `open-text-alone` has only that.
        """
        store = Store.open(self.store) if self.store.exists() else Store.create(self.store)
        if name == "own":
            extract_features(self._table(), self.store, name=name, stages=["text"])
            self._write(Store.open(self.store), name, store.dataset(name).annotations)
        elif name not in store.datasets:
            annotations = self._open() if name.startswith("open") else self.choices
            self._write(store, name, self._more() if name == "more-choices" else annotations)

    def embed(self, name: str, texts: Sequence[str]) -> Tensor:
        """(N, D) unit vectors, kept under `name`."""
        path = self.work / f"{name}.npy"
        if not path.exists():
            weights = locate_text_model(Library("text", {}, may_download=True), ENCODER)
            model, tokenizer, _ = load_text_model(weights)
            distinct, found = sorted(set(texts), key=lambda text: (len(text), text)), {}
            for start in range(0, len(distinct), 128):
                part = distinct[start : start + 128]
                tokens = tokenizer(part, padding=True, return_tensors="pt")
                with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
                    states_BLD = model(**tokens).last_hidden_state.float()
                sums_BD = (states_BLD * tokens["attention_mask"][..., None]).sum(1)
                found |= dict(zip(part, torch.nn.functional.normalize(sums_BD), strict=True))
            np.save(path, torch.stack([found[text] for text in texts]).half().numpy())
        return torch.from_numpy(np.load(path)).float()

    @cached_property
    def vectors(self) -> Mapping[str, Tensor]:
        """(2, D) for each video."""
        texts = [text for pair in self.described.values() for text in pair]
        return dict(zip(self.described, self.embed("videos", texts).split(2), strict=True))

    def _table(self) -> Path:
        header = ["video", "question", *(f"a{place}" for place in range(5)), "answer", "split"]
        rows = (
            [f"{video_of(q)}.mp4", q.text, *q.choices, q.answer, q.split]
            for q in self.choices.questions.values()
        )
        with (self.work / "own.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return self.work / "own.csv"

    def _open(self) -> Annotations:
        return read_questions(self.data / "nextqa-open").annotations

    def _more(self) -> Annotations:
        """Each open question that is not answered by yes or no gets four wrong choices."""
        rows = [q for q in self._open().split("train") if q.label not in ("yes", "no")]
        asked_ND = self.embed("open-questions", [q.text for q in rows])
        answers_ND = self.embed("open-answers", [q.label for q in rows])
        rng, added = np.random.default_rng(0), {}
        nearest = (part @ asked_ND.T for part in asked_ND.split(512))
        for number, near in enumerate(r for p in nearest for r in p.topk(_NEIGHBOURS).indices):
            pool = [
                number,
                *(n for n in rng.permutation(near) if rows[n].media != rows[number].media),
            ]
            alike_PP, kept = (answers_ND[pool] @ answers_ND[pool].T > _SAME_ANSWER).numpy(), [0]
            for place in range(1, len(pool)):
                if len(kept) < 5 and not alike_PP[place, kept].any():
                    kept.append(place)
            if len(kept) == 5:
                order = rng.permutation(5).tolist()
                choices = tuple(rows[pool[kept[place]]].label for place in order)
                id, media = f"open-{number}", (video_of(rows[number]),)
                added[id] = Question(id, "train", rows[number].text, media, choices, order.index(0))
        videos = {question.media[0] for question in added.values()}
        assert videos.isdisjoint(q.media[0] for q in self.choices.split("val"))
        media = {**{id: Media(id) for id in sorted(videos)}, **self.choices.media}
        return Annotations(self.choices.kind, media, {**self.choices.questions, **added})

    def _write(self, store: Store, name: str, annotations: Annotations) -> None:
        with DatasetWriter(store, name, annotations) as writer:
            if name.startswith("open-text"):
                writer.add_stage("text", {"encoder": ENCODER}, "text", {"pooling": "mean"})
                texts = list(annotations.texts())
                asked_ND = self.embed("open-texts", [text.question for text in texts])
                for text, row in zip(texts, asked_ND[:, None].half().numpy(), strict=True):
                    writer.add("text", text.id, {"features": row})
            if name == "open-text-alone":
                return
            for stage in ("appearance", "motion", "captions"):
                writer.add_stage(stage, {"stand-in": stage, "encoder": ENCODER})
            for id in annotations.media:
                caption_D, action_D = self.vectors[Path(id).stem].half().numpy()
                writer.add("appearance", id, {"features": caption_D[None, None]})
                writer.add("motion", id, {"features": action_D[None]})
                row = captions_to_row(map(Caption, self.described[Path(id).stem]))
                writer.add("captions", id, row)


def video_of(question: Question) -> str:
    return Path(question.media[0]).stem
