"""What a task is: the columns that state it, and its target, loss, decision and metric.

Axes: B or N questions, K candidates.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

import numpy as np
import scipy  # which loads each part on first use

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Array
from reelcache.features.tables.table import ANSWER_COLUMNS, Table
from reelcache.features.tasks.measures import Accuracy, Metric
from reelcache.features.tasks.measures import Predictions as Predictions

if TYPE_CHECKING:
    from torch import Tensor

OUTSIDE = -1  # the answer of a question whose label is no class, so that every prediction is wrong
MOST_KEPT, BEST_KEPT = 100, 10  # of over a hundred rival scores, a file keeps the ten best


class Target(NamedTuple):
    """The fields of a `Question` that its task reads from a table's row."""

    choices: tuple[str, ...] = ()
    answer: int | None = None
    label: str = ""
    labels: tuple[str, ...] | None = None
    target: float | None = None


class Answer(TypedDict, total=False):
    """A prediction as users get it."""

    prediction: Any  # of the kind that `Task.truth` is
    probability: float
    choices: list[str]
    probabilities: list[float]


class Confusion(TypedDict):
    labels: list[str]
    counts: list[list[int]]  # a row for each true class, and a column for each predicted


class Figures(TypedDict, total=False):
    """Of some predictions. A group is a type of question."""

    accuracy: float | None  # each metric under its name; None without labels
    map: float | None
    mae: float | None
    interval: list[float]
    count: int
    unlabelled: int
    groups: dict[str, float]
    counts: dict[str, int]
    classes: dict[str, float]
    class_counts: dict[str, int]
    balanced_accuracy: float
    confusion: Confusion
    unseen_answers: int


class Task:
    """As it stands, one candidate is right. A task with another target overrides what differs."""

    name: str  # also the stored kind of one's own table
    description: str
    like: str = ""  # a task whose stages in a recipe this one takes too
    videos = 1  # a question
    has_text = True
    answer_columns: tuple[str, ...] = ANSWER_COLUMNS  # a labelled table has one of them
    target: Literal["choice", "video", "class"] | None  # what the scores are over
    is_exclusive = True  # one candidate is right; otherwise each score has a target of its own
    has_names = True  # whether its classes are words
    metric: Metric = Accuracy()

    def recognises(self, table: Table) -> bool:
        raise NotImplementedError

    def read(self, table: Table) -> list[Target]:
        """One for each record."""
        raise NotImplementedError

    def notes(self, table: Table, targets: Sequence[Target]) -> list[str]:
        """What the user should hear of what was read."""
        return []

    def figures(
        self, questions: Sequence[Question], predictions: Predictions, classes: Sequence[str]
    ) -> Figures:
        """What to report of the labelled questions beside their metric."""
        return {}

    def classes(self, training: Iterable[Question]) -> tuple[str, ...]:
        """What a model chooses among, if questions do not bring their own candidates."""
        return tuple(sorted({question.label for question in training} - {""}))

    def is_learnable(self, classes: Sequence[str]) -> bool:
        return self.target != "class" or len(classes) >= (2 if self.is_exclusive else 1)

    def numbered(self, questions: Iterable[Question], classes: Sequence[str]) -> list[Question]:
        """The questions, with each label's place among the classes as its answer."""
        places = {name: place for place, name in enumerate(classes)}
        return [
            q._replace(answer=places.get(q.label, OUTSIDE)) if q.label else q for q in questions
        ]

    def targets(self, questions: Sequence[Question], classes: Sequence[str]) -> Array:
        """What `loss` compares scores with, a row for each numbered question."""
        return np.array([-1 if q.answer is None else q.answer for q in questions], np.int64)

    def loss(self, scores_BK: "Tensor", valid_BK: "Tensor", targets: "Tensor") -> "Tensor":
        """(B,): the cross-entropy. It calls only the tensors' methods, so as to need no import."""
        log_p_BK = scores_BK.float().where(valid_BK, -np.inf).log_softmax(1)
        return -log_p_BK.gather(1, targets[:, None])[:, 0]

    def decide(self, scores_NK: Array, classes: Sequence[str] = ()) -> list[Any]:
        """Each question's prediction. Padding has the score minus infinity."""
        return list(scores_NK.argmax(1).tolist())

    def probabilities(self, scores_NK: Array) -> Array:
        p_NK: Array = scipy.special.softmax(scores_NK.astype(float), axis=1)
        return p_NK

    def merit(self, scores_NK: Array, targets: Array, classes: Sequence[str]) -> float:
        """The metric, from arrays alone, and negated if lower is better."""
        return round(100 * float((scores_NK.argmax(1) == targets).mean()), 2)

    def errors(self, scores_NK: Array, targets: Array) -> Array:
        """(N,): how surely each row is wrong. It is negative for one that is right."""
        leads_N = scores_NK.max(1) - np.take_along_axis(scores_NK, targets[:, None], 1)[:, 0]
        wrong_N = np.where(targets < 0, 0, leads_N + 1e-6)  # one that lost a tie is wrong too
        return np.where(scores_NK.argmax(1) == targets, -1, wrong_N)

    def truth(self, question: Question) -> Any:
        """A labelled question's right answer, as users get it."""
        return question.label or (question.choices or question.media)[question.answer or 0]

    def answer(self, scores_K: Array, names: Sequence[str]) -> Answer:
        """`names` are the classes, or the question's own candidates."""
        [shares_K] = self.probabilities(scores_K[None, : len(names)])
        best_first = np.argsort(-shares_K, kind="stable").tolist()
        shown = list(range(len(names))) if self.lists_all(len(names)) else best_first[:BEST_KEPT]
        return {
            "prediction": names[best_first[0]],
            "probability": round(float(shares_K[best_first[0]]), 6),
            "choices": [names[place] for place in shown],
            "probabilities": shares_K[shown].round(6).tolist(),
        }

    def text(self, prediction: Any) -> Any:
        """As one cell of a table."""
        return prediction

    def lists_all(self, count: int) -> bool:
        """Whether a file keeps each of so many scores."""
        return count <= MOST_KEPT or not self.is_exclusive

    def realigned(self, scores_NK: Array, own: Sequence[str], classes: Sequence[str]) -> Array:
        """Scores over a model's `own` classes, as scores over `classes`, which include those."""
        places = {name: place for place, name in enumerate(classes)}
        wide_NK = np.full((len(scores_NK), len(classes)), min(0, scores_NK.min()) - 20, np.float32)
        wide_NK[:, [places[name] for name in own]] = scores_NK
        return wide_NK

    def can_judge(self, fitted: Array, held: Array) -> Array:
        """Which of the `held` targets a model could have learned from the `fitted` ones."""
        return np.isin(held, fitted) if self.target == "class" else np.ones(len(held), bool)

    def guesses(
        self, training: Sequence[Question], asked: Sequence[Question]
    ) -> dict[str, Predictions]:
        """By name, the answers of the rivals that read no features."""
        return {"majority": self.majority(training, asked)}

    def majority(self, training: Sequence[Question], asked: Sequence[Question]) -> Predictions:
        """The choice whose words were most often right. Ties go to the commonest position."""
        answered = [(q.choices, q.answer) for q in training if q.answer is not None]
        words = Counter(choices[answer] for choices, answer in answered if choices)
        places = Counter(answer for _, answer in answered)
        [(commonest, _)] = places.most_common(1)

        def guess(choices: Sequence[str]) -> int:
            ranks = [(words[choice], places[place]) for place, choice in enumerate(choices)]
            return ranks.index(max(ranks)) if ranks else commonest

        return {question.id: guess(question.choices) for question in asked}
