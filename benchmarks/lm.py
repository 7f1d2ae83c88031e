"""A training step of `lm`, on a seeded causal model of MiniLM's size and generated questions."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from benchmarks.harness import Comparison, compare
from reelcache.features.annotations import Question
from reelcache.train.data.batches import Batches
from reelcache.train.loop.steps import Stepper
from reelcache.train.registry import create_model

_WORDS = [f"w{number}" for number in range(30_000)]


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    with TemporaryDirectory() as folder:
        _write_model(Path(folder), layers=1 if quick else 6)
        for context in (12,) if quick else (12, 100):  # a question; one with a video's captions
            yield _compare(folder, context, torch.device(device))


def _write_model(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    config = transformers.LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=layers,
        num_attention_heads=12,
    )
    transformers.LlamaModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)}).save_pretrained(folder)


def _compare(folder: str, context: int, device: torch.device) -> Comparison:
    """The rival has the same loop and fused Adam, and its batch too holds like lengths."""
    rng = np.random.default_rng(0)

    def words(count: int) -> str:
        return " ".join(_WORDS[n] for n in rng.integers(len(_WORDS), size=count))

    questions = [
        Question(str(n), "", words(context), ("",), tuple(map(words, rng.integers(1, 6, 5))), 0)
        for n in range(16)
    ]
    steps, scores = [], []
    for share in (False, True):
        values = {"lm": folder, "evidence": "none", "max_tokens": 256, "share_context": share}
        model = create_model("lm", values, "choices")
        batches = Batches(questions, model.inputs({}), {}, {}, device)
        [batch] = batches.load([np.arange(len(questions))], with_answers=True)
        network = model.build(batches.shapes, {}).to(device)
        scores.append(network(batch).detach())
        steps.append(Stepper(network, model.settings, device))
        steps[-1].step(batch, None)
    torch.testing.assert_close(*scores, atol=2e-2, rtol=0)
    return compare(
        f"Training step, `lm`, 16 questions of {context} tokens",
        "a sequence for each candidate",
        lambda: steps[0].step(batch, None),
        lambda: steps[1].step(batch, None),
        lambda *_: None,  # compared above, before the two trained apart
    )
