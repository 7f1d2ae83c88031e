"""Fine-tunes a text encoder to pick the right choice from the question and the choices alone."""

import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import transformers
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from reelcache.features.annotations import Question
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.progress import progress
from reelcache.features.common.rows import Array
from reelcache.features.common.settings import Settings
from reelcache.train.loop.machine import find_device

_BERT_LR, _BERT_WIDTH = 5e-5, 768
_BATCHES_PER_POOL = 50
_SCORING_BATCH = 32


class TuningSettings(Settings):
    epochs: PositiveInt = 3
    batch_size: PositiveInt = 16  # questions, each with all its choices
    lr: PositiveFloat | None = None  # by default BERT's 5e-5, scaled inversely with the width
    warmup: float = Field(0.1, ge=0, lt=1)  # share of the steps; the rate then falls to zero
    weight_decay: float = Field(0.01, ge=0)
    max_tokens: int = Field(128, ge=8)
    seed: int = Field(0, ge=0, lt=2**32)
    device: str = "auto"
    precision: Literal["auto", "float32"] = "auto"  # auto is bfloat16 where CUDA has it


class _Batch(NamedTuple):
    """B questions with K choices at most, as N sequences of L tokens."""

    inputs_NL: dict[str, Tensor]
    slots_N: Tensor  # each sequence's place in the flattened (B, K) table of scores
    answers_B: Tensor
    width: int  # K


class _Tokenised:
    """Every question with each of its choices, tokenised once."""

    def __init__(self, questions: Sequence[Question], tokenizer: Any, max_tokens: int) -> None:
        self._counts_Q = np.array([len(question.choices) for question in questions])
        self._starts_Q = self._counts_Q.cumsum() - self._counts_Q
        self._answers_Q = np.array([question.answer or 0 for question in questions])
        self._pad_id = tokenizer.pad_token_id
        encoded = tokenizer(
            [question.text for question in questions for _ in question.choices],
            [choice for question in questions for choice in question.choices],
            truncation=True,
            max_length=min(max_tokens, tokenizer.model_max_length),
            return_attention_mask=True,
        )
        self._sequences: dict[str, list[list[int]]] = dict(encoded)
        lengths_S = np.array([len(ids) for ids in encoded["input_ids"]])
        self.lengths_Q: Array = np.maximum.reduceat(lengths_S, self._starts_Q)

    def batch(self, rows_B: Array, device: torch.device) -> _Batch:
        width = int(self._counts_Q[rows_B].max())
        question_N, choice_N = np.nonzero(np.arange(width) < self._counts_Q[rows_B, None])
        sequence_N = self._starts_Q[rows_B][question_N] + choice_N
        shape = (len(sequence_N), int(self.lengths_Q[rows_B].max()))
        inputs_NL = {}
        for name, sequences in self._sequences.items():
            padded_NL = np.full(shape, self._pad_id if name == "input_ids" else 0, np.int64)
            for padded_L, index in zip(padded_NL, sequence_N, strict=True):
                padded_L[: len(sequences[index])] = sequences[index]
            inputs_NL[name] = _to(padded_NL, device)
        slots_N = _to(question_N * width + choice_N, device)
        return _Batch(inputs_NL, slots_N, _to(self._answers_Q[rows_B], device), width)


def _to(array: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def bucketed_batches(lengths_Q: Array, size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Random batches of similar lengths. Sorting within pools keeps their members random too."""
    order_Q = rng.permutation(len(lengths_Q))
    batches = []
    for pool in _chunks(order_Q, size * _BATCHES_PER_POOL):
        batches += _chunks(pool[np.argsort(lengths_Q[pool], kind="stable")], size)
    return (batches[index] for index in rng.permutation(len(batches)))


def _chunks(rows: Array, size: int) -> list[Array]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class TextTuner(nn.Module):
    """An encoder under a linear head on its mean token. Only the encoder is kept."""

    def __init__(self, model: str, settings: TuningSettings) -> None:
        super().__init__()
        self.settings, self.device = settings, find_device(settings.device)
        torch.manual_seed(settings.seed)
        self.tokenizer, self.encoder = _load(model)
        width = self.encoder.config.hidden_size
        self.head = nn.Linear(width, 1, bias=False)  # a bias would cancel between choices
        self.lr = settings.lr or _BERT_LR * _BERT_WIDTH / width
        may_halve = settings.precision == "auto" and self.device.type == "cuda"
        self._half = may_halve and torch.cuda.is_bf16_supported(including_emulation=False)
        self.to(self.device)

    def forward(self, batch: _Batch) -> Tensor:
        """Scores (B, K); a question's missing choices get minus infinity."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._half):
            states_NLD = self.encoder(**batch.inputs_NL).last_hidden_state
        mask_NL = batch.inputs_NL["attention_mask"]
        scores_N = (self.head(states_NLD.float())[..., 0] * mask_NL).sum(1) / mask_NL.sum(1)
        table = scores_N.new_full((len(batch.answers_B) * batch.width,), -math.inf)
        scores_BK: Tensor = table.index_copy(0, batch.slots_N, scores_N).view(-1, batch.width)
        return scores_BK

    def fit(self, questions: Sequence[Question]) -> list[float]:
        """Train for the set number of epochs, selecting nothing. Returns each epoch's loss."""
        settings = self.settings
        data = _Tokenised(questions, self.tokenizer, settings.max_tokens)
        optimizer, schedule = self._optimizer(math.ceil(len(questions) / settings.batch_size))
        rng = np.random.default_rng(settings.seed)
        losses = []
        self.train()
        with progress("tuning", settings.epochs * len(questions), "questions") as advance:
            for epoch in range(1, settings.epochs + 1):
                total = torch.zeros((), device=self.device)
                for rows_B in bucketed_batches(data.lengths_Q, settings.batch_size, rng):
                    batch = data.batch(rows_B, self.device)
                    loss = nn.functional.cross_entropy(self(batch), batch.answers_B)
                    loss.backward()
                    nn.utils.clip_grad_norm_(self.parameters(), 1.0)
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
                    total += loss.detach() * len(rows_B)
                    advance(len(rows_B))
                losses.append(total.item() / len(questions))
                if not math.isfinite(losses[-1]):
                    raise Error(
                        f"The loss is not finite in epoch {epoch}. Lower it with --set lr=."
                    )
        return losses

    @torch.inference_mode()
    def predict(self, questions: Sequence[Question]) -> dict[str, int]:
        data = _Tokenised(questions, self.tokenizer, self.settings.max_tokens)
        order_Q = np.argsort(data.lengths_Q, kind="stable")
        chosen = []
        self.eval()
        with progress("scoring", len(questions), "questions") as advance:
            for rows_B in _chunks(order_Q, _SCORING_BATCH):
                chosen.append(self(data.batch(rows_B, self.device)).argmax(1))
                advance(len(rows_B))
        ids = [questions[row].id for row in order_Q]
        return dict(zip(ids, torch.cat(chosen).tolist(), strict=True))

    def save(self, folder: Path) -> None:
        self.encoder.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # written for their owner's eyes alone
            shutil.copymode(folder / "config.json", weights)

    def _optimizer(
        self, steps_per_epoch: int
    ) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p.ndim > 1]},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(
            groups, self.lr, weight_decay=self.settings.weight_decay, fused=True
        )
        steps = self.settings.epochs * steps_per_epoch
        warmup = int(self.settings.warmup * steps)
        return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps)


def _load(model: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()  # the unused heads of a checkpoint are expected
    transformers.logging.disable_progress_bar()
    try:
        encoder = transformers.AutoModel.from_pretrained(
            model, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the hub, safetensors and each tokenizer have their own errors
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the text encoder {model!r}: {reason} Give --model a Hugging Face name, "
            "such as google-bert/bert-base-uncased, or a local folder."
        ) from None
    if tokenizer.pad_token_id is None or getattr(encoder.config, "is_encoder_decoder", False):
        raise UsageError(f"{model!r} is not a BERT-like text encoder. Choose another --model.")
    return tokenizer, encoder
