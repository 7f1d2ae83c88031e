"""The models for questions on two objects: a scorer alone, and CF-PACR around two."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from reelcache.features.annotations import Annotations, Kind, Question
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.datasets import dataset_kind
from reelcache.train.interface import Batch, Input, Network, Rows, Shapes, Stages, Standardise
from reelcache.train.loop.schedule import sized_schedule
from reelcache.train.model import Family, Model
from reelcache.train.pacs import effects, tasks
from reelcache.train.pacs.backbones import AudioClip, Clip, LateFusion, TokenTransformer
from reelcache.train.pacs.scorers import Scorer, Setup
from reelcache.train.pacs.settings import CfpacrSettings, PacsSettings, TaskSettings
from reelcache.train.probe.blend import BlendableModel, BlendableNetwork, blend_inputs
from reelcache.train.probe.model import Probe, ProbeNetwork, ProbeSettings
from reelcache.train.runs.folder import Result
from reelcache.train.scored import Scored, estimate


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


_OF_THE_PAPER = {"fusion", "alpha", "beta", "gamma"}  # naming one asks for the paper's form


class _OnPairs(Model):
    """The rows of the task that the settings name."""

    settings: TaskSettings

    @property
    def _classes(self) -> int | None:
        return len(tasks.MATERIALS) if self.settings.task == "material" else None

    def questions(self, annotations: Annotations) -> list[Question]:
        return tasks.task_questions(annotations, self.settings.task)

    def pose(self, question: Question) -> Question:
        if self._classes:  # only the paper's head looks at the second object
            media = (question.media[0], question.media[-1])
            return question._replace(media=media, choices=tasks.MATERIALS)
        if len(question.media) != 2 or question.choices:
            raise UsageError("This run chooses between two objects: give two videos, no --choice.")
        return question

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> Result:
        figures = effects.material_figures(scored, data) if self._classes else {}
        return figures | super().summarise(network, scored, data)


class _PairProbeSettings(ProbeSettings, TaskSettings):
    pass


class _PairProbe(_OnPairs, Probe):
    settings: _PairProbeSettings
    settings_type = _PairProbeSettings

    def __init__(self, values: Mapping[str, Any], kind: Kind) -> None:
        super().__init__(values, kind)
        if self._classes:  # the question names the answer
            self.target, self.has_text = "class", False

    def build(self, shapes: Shapes, stages: Stages) -> ProbeNetwork:
        return super().build({**shapes, "classes": (self._classes or 0,)}, stages)


class PacsModel(_OnPairs, BlendableModel):
    """One scorer alone, or CF-PACR's two: the visual one, then the audiovisual."""

    settings: PacsSettings

    def __init__(self, scorers: Sequence[type[Scorer]], settings: PacsSettings, kind: Kind) -> None:
        self.kind = kind
        self.settings = settings
        self._scorers = scorers

    def inputs(self, stages: Stages) -> dict[str, Input]:
        if "clap" in self.read_before and "audioclip" not in self.read_before:
            stages = {name: record for name, record in stages.items() if name != "audioclip"}
        inputs, settings = self._wiring(stages)[0], self.settings
        is_fused = isinstance(settings, CfpacrSettings) and settings.form == "paper"
        if is_fused or self._classes or not settings.blend:
            return inputs
        return inputs | blend_inputs(self.kind, inputs, stages, "question" in settings.inputs)

    def build_alone(self, shapes: Shapes, stages: Stages) -> OnBranches:
        branches = [
            Branch(scorer(setup, {own: shapes[shared] for own, shared in names.items()}), names)
            for (scorer, setup), names in zip(
                self._setups(stages), self._wiring(stages)[1], strict=True
            )
        ]
        if isinstance(self.settings, CfpacrSettings):
            form = Cfpacr if self.settings.form == "paper" else CfpacrApart
            return form(branches[0], branches[1], self._classes, self.settings)
        return Alone(branches[0])

    def derived_settings(self, training: Sequence[Question], stages: Stages) -> dict[str, Any]:
        derived, backbone = {}, self._scorers[-1]
        if not dataset_kind(self.kind).is_published:
            own = {} if backbone in FAMILY.backbones.values() else backbone.defaults
            derived = {**sized_schedule(len(training)), "lr": 1e-3, "decay_after": (), **own}
        for scorer in self._scorers:
            derived |= scorer.derived_settings(self.settings, len(training))
        return derived

    def sampling_weights(self, questions: Sequence[Question], data: Annotations) -> Array | None:
        power = self.settings.rebalance
        return tasks.rebalancing_weights(questions, data, power) if power else None

    def warnings(self, stages: Stages) -> list[str]:
        said = (line for scorer, setup in self._setups(stages) for line in scorer.warnings(setup))
        return list(dict.fromkeys(said))

    def summarise(self, network: Network, scored: Scored, data: Annotations) -> Result:
        figures = super().summarise(network, scored, data)
        if isinstance(network, Cfpacr) and scored.is_labelled:
            backbone = "factual" if isinstance(network, CfpacrApart) else None
            figures |= effects.effect_figures(scored, network.chosen_tau, backbone)
            if network.blend:  # without the probe, but with the subtraction
                figures["alone"] = estimate([effects.with_tau(scored, network.chosen_tau, "alone")])
        return figures

    def analyse(
        self,
        network: Network,
        report: Scored,
        select: Scored | None,
        training: Sequence[Question],
        data: Annotations,
    ) -> dict[str, Any]:
        if not isinstance(network, Cfpacr):
            return {}
        return effects.analyse_effects(report, select, network.chosen_tau, training, data)

    def _setups(self, stages: Stages) -> list[tuple[type[Scorer], Setup]]:
        setups = []
        for place, scorer in enumerate(self._scorers, 1):
            withheld = {"question"} if self._classes else set()
            if place < len(self._scorers) or not scorer.hears:
                withheld.add("audio")
            modalities = tuple(name for name in self.settings.inputs if name not in withheld)
            if not modalities:
                raise UsageError(
                    f"inputs={','.join(self.settings.inputs)} leaves {scorer.__name__} nothing to "
                    f"read, since it gets no {' and no '.join(sorted(withheld))} here."
                )
            setups.append((scorer, Setup(self.settings, stages, modalities, self._classes)))
        return setups

    def _wiring(self, stages: Stages) -> tuple[dict[str, Input], list[dict[str, str]]]:
        """The inputs, each once though both branches read it, and each branch's names for them."""
        inputs: dict[str, Input] = {}
        wiring = []
        for scorer, setup in self._setups(stages):
            names = {}
            for own, spec in scorer.inputs(setup).items():
                names[own] = own if inputs.get(own, spec) == spec else f"audiovisual {own}"
                inputs[names[own]] = spec
            wiring.append(names)
        return inputs, wiring


def _with_own(base: type[PacsSettings], scorers: Sequence[type[Scorer]]) -> type[PacsSettings]:
    mixins = dict.fromkeys(scorer.settings_mixin for scorer in scorers if scorer.settings_mixin)
    return type(base.__name__, (base, *mixins), {}) if mixins else base


def _create(
    method: str | None, scorers: Sequence[type[Scorer]], values: Mapping[str, Any], kind: Kind
) -> PacsModel:
    if len(scorers) > (2 if method else 1):
        raise UsageError("MODEL is BACKBONE, cfpacr+BACKBONE or cfpacr+VISUAL+AUDIOVISUAL.")
    if method is None:
        settings = _with_own(PacsSettings, scorers).parse(
            {**scorers[0].defaults, **values}, "training"
        )
    else:
        is_paper = values.get("form", "paper" if _OF_THE_PAPER & values.keys() else "") == "paper"
        defaults = {"form": "paper"} if is_paper else {"form": "apart", **scorers[-1].defaults}
        settings = _with_own(CfpacrSettings, scorers).parse({**defaults, **values}, "cfpacr")
        scorers = [scorers[0], scorers[-1]]
        if not scorers[1].hears or "audio" not in settings.inputs:
            raise UsageError(
                "CF-PACR needs a backbone that hears, such as cfpacr+audioclip, and audio among "
                "its inputs. Its visual branch is that backbone without the audio."
            )
    if settings.head == "paper" and LateFusion not in scorers:
        raise UsageError("head=paper is a setting of late-fusion.")
    if issubclass(scorers[0], AudioClip) and not {"question", "image"} <= set(settings.inputs):
        raise UsageError("clip and audioclip compare a question with an image; inputs needs both.")
    return PacsModel(scorers, settings, kind)


FAMILY = Family(
    methods=("cfpacr",),
    backbones={
        "late-fusion": LateFusion,
        "clip": Clip,
        "audioclip": AudioClip,
        "token-transformer": TokenTransformer,
    },
    backbone_type=Scorer,
    create=_create,
    probe=_PairProbe,
)
