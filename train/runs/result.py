"""What result.json holds, which is also what `train` and `evaluate` return."""

from typing import TypedDict

from reelcache.features.tasks import TASKS
from reelcache.features.tasks.interface import Figures
from reelcache.train.scored import Estimate, Gain

BLENDED = " blended with a probe"  # ends a blend's name


class Overlap(TypedDict, total=False):
    """The reported questions that share a video or a group with the training ones."""

    count: int
    accuracy_without: float | None
    interval_without: list[float]


class Result(Figures, total=False):
    model: str
    seed: int
    split: str
    epoch: int
    selected_on: str
    trained_on: str
    dropped: dict[str, int]  # by split
    warnings: list[str]
    group_intervals: dict[str, list[float]]
    splits: dict[str, "Result"]  # the figures of those that are not reported
    overlap: Overlap

    baselines: dict[str, float]
    over_probe: Gain
    verdict: str

    # Over several seeds.
    deviation: float | None
    runs: list["Result"]

    # Of a blend.
    blend: dict[str, float]  # the weights
    alone: Estimate  # without the probe

    # Of CF-PACR, and of PACS's materials.
    form: str
    tau: float
    without_cf: Estimate
    backbone: Estimate
    gain: Gain
    macro_accuracy: float
    any_material_accuracy: float


def headline(result: Result) -> float | None:
    """The value of the task's metric. None if the split has no labels."""
    [name] = {task.metric.name for task in TASKS.values()} & result.keys()
    value = result.get(name)
    return value if isinstance(value, int | float) else None


def title(result: Result, name: str | None = None) -> str:
    """What the figures belong to. `name` stands in for the model's own."""
    form = f" (form={result['form']})" if "form" in result else ""
    blended = BLENDED if result["model"].endswith(BLENDED) else ""
    return (name or result["model"].removesuffix(BLENDED)) + form + blended
