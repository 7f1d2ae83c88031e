"""A scorer alone, and CF-PACR around a visual and an audiovisual one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError
from reelcache.train.interface import Batch, Rows, Standardise
from reelcache.train.pacs import effects
from reelcache.train.pacs.scorers import Scorer
from reelcache.train.pacs.settings import CfpacrSettings
from reelcache.train.probe.blend import BlendableNetwork
from reelcache.train.scored import Scored


class Branch(nn.Module):
    """A scorer that sees its own inputs alone, under its own names for them."""

    def __init__(self, scorer: Scorer, names: dict[str, str]) -> None:
        super().__init__()
        self.scorer = scorer
        self._names = {"media": "media", **names}
        self._names |= {f"{own}.lengths": f"{shared}.lengths" for own, shared in names.items()}

    def view(self, batch: Batch) -> Batch:
        return {own: batch[shared] for own, shared in self._names.items() if shared in batch}

    def forward(self, batch: Batch) -> Tensor:
        scores_BK: Tensor = self.scorer(self.view(batch))
        if scores_BK.shape != batch["valid"].shape:
            raise UsageError(
                f"{type(self.scorer).__name__} returned scores of shape {tuple(scores_BK.shape)}, "
                f"not one for each question and candidate: {tuple(batch['valid'].shape)}."
            )
        return scores_BK.float()


class OnBranches(BlendableNetwork):
    def prepare(self, batches: Iterable[Batch]) -> None:
        norms = [
            (branch, module)
            for branch in self.children()
            if isinstance(branch, Branch)
            for module in branch.modules()
            if isinstance(module, Standardise)
        ]
        for batch in batches if norms else ():
            for branch, norm in norms:
                norm.observe(branch.view(batch))
        for _, norm in norms:
            norm.settle()


class Alone(OnBranches):
    def __init__(self, branch: Branch) -> None:
        super().__init__()
        self.branch = branch
        self.capturable = branch.scorer.capturable

    def forward(self, batch: Batch) -> Tensor:
        scores_BK: Tensor = self.branch(batch)
        return scores_BK

    def losses(self, batch: Batch, phase: None) -> dict[str, Tensor]:
        return {"answer": self.branch.scorer.loss(self(batch), batch["answer"])}


class Cfpacr(OnBranches):
    """The paper's form: the branches are fused, and trained together."""

    tau: Tensor

    def __init__(
        self, visual: Branch, audiovisual: Branch, classes: int | None, settings: CfpacrSettings
    ) -> None:
        super().__init__()
        self.visual, self.audiovisual, self.settings = visual, audiovisual, settings
        self.capturable = visual.scorer.capturable and audiovisual.scorer.capturable
        # One number for a pair: a value for each place would make answers depend on the order.
        self.d = nn.Parameter(torch.zeros(classes or 1))
        tau = effects.PAPER_TAU if settings.tau is None else settings.tau
        self.register_buffer("tau", torch.tensor(tau, dtype=torch.float64))

    @property
    def chosen_tau(self) -> float:
        return float(self.tau)

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch)["scores"]

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        # The fusions flatten large logits, and float32 would round two confident scores to a tie.
        logits = self.visual(batch).double(), self.audiovisual(batch).double()
        return effects.effect_outputs(*logits, self.d, self.tau, self.settings.fusion)

    def losses(self, batch: Batch, phase: None) -> dict[str, Tensor]:
        settings = self.settings
        factual, counterfactual, kl = effects.cfpacr_losses(
            self.visual(batch), self.audiovisual(batch), self.d, batch["answer"], settings.fusion
        )
        return {
            "factual": settings.alpha * factual,
            "counterfactual": settings.beta * counterfactual,
            "kl": settings.gamma * kl,
        }

    def calibrate(self, selection: Scored) -> Scored:
        if self.settings.tau is None:
            self.tau.fill_(effects.best_tau(selection))
        return effects.with_tau(selection, self.chosen_tau)

    def explain(self, batch: Batch, question: Question, rows: Rows) -> dict[str, Any]:
        outputs = {name: values_BK[0].tolist() for name, values_BK in self.outputs(batch).items()}
        return {"tau": self.chosen_tau, "debiased": outputs.pop("scores"), **outputs}


class CfpacrApart(Cfpacr):
    """Each branch trains as it would alone, so that with τ = 0 this is the backbone."""

    def __init__(
        self, visual: Branch, audiovisual: Branch, classes: int | None, settings: CfpacrSettings
    ) -> None:
        super().__init__(visual, audiovisual, classes, settings)
        del self.d  # a constant would cancel from the answer
        self.tau.fill_(effects.CAUTIOUS_TAU if settings.tau is None else settings.tau)

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        visual_BK, backbone = self.visual(batch), self.blended(batch, self.audiovisual(batch))
        return backbone | {
            "scores": backbone["scores"] - self.tau * visual_BK,
            "factual": backbone["scores"],
            "counterfactual": visual_BK,
        }

    def explain(self, batch: Batch, question: Question, rows: Rows) -> dict[str, Any]:
        names = {"debiased": "scores", "audiovisual": "factual", "visual": "counterfactual"}
        outputs = self.outputs(batch)
        return {"tau": self.chosen_tau, **{n: outputs[key][0].tolist() for n, key in names.items()}}

    def losses(self, batch: Batch, phase: None) -> dict[str, Tensor]:
        branches = {"visual": self.visual, "audiovisual": self.audiovisual}
        return {name: b.scorer.loss(b(batch), batch["answer"]) for name, b in branches.items()}

    def calibrate(self, selection: Scored) -> Scored:
        """The backbone's network chooses the epoch."""
        if self.blend:
            outputs = {**selection.outputs, "factual": self.blend.calibrate(selection)}
            selection = replace(selection, outputs=outputs)
        if self.settings.tau is None:
            self.tau.fill_(effects.harmless_tau(selection))
        return selection.by_output("alone" if self.blend else "factual")
