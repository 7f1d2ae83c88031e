"""What a run leaves once it has trained: scores, predictions, explanations and its result."""

from collections.abc import Mapping, Sequence

from reelcache.features.store import Dataset
from reelcache.train.data.splits import Splits, labelled, links_in
from reelcache.train.interface import Model, Network
from reelcache.train.probe.fitting import probe_predictions
from reelcache.train.runs import folder as files
from reelcache.train.runs.folder import Run
from reelcache.train.runs.inference import explain_stored, reading_of, score_stored
from reelcache.train.runs.leakage import tuned_stage
from reelcache.train.runs.results import Judge

_EXPLAINED = 12  # of the worst mistakes, and as many other rows


def finish(
    run: Run,
    model: Model,
    network: Network,
    data: Dataset,
    splits: Splits,
    dropped: Mapping[str, int],
    warnings: Sequence[str],
) -> None:
    annotations, device = data.annotations, model.settings.device
    judged = [split for split in splits.scored if not tuned_stage(run.stages, annotations, split)]
    asked = [question for split in judged for question in labelled(splits.scored[split])]
    probe = probe_predictions(model, data, splits.training, asked)
    run.write(files.PROBE_PREDICTIONS, probe, indent=None)
    judge, figures = Judge(run, splits.training, links_in(data), probe), {}
    for split, questions in splits.scored.items():
        scored = score_stored(run, model, network, questions, data, device)
        run.write(files.scores_file(split), scored.to_json(), indent=None)
        run.write_predictions(scored, split)
        if split in judged:
            figures[split] = judge.figures(scored) | model.summarise(network, scored, annotations)
        if split == splits.report_split:
            report = scored
    select = (
        score_stored(run, model, network, splits.select, data, device) if splits.select else None
    )
    analysis = model.analyse(network, report, select, splits.training, annotations)
    run.write(files.ANALYSIS, analysis)

    spread = range(0, len(report.questions), -(-len(report.questions) // _EXPLAINED))
    shown = [report.questions[row] for row in (*report.worst_mistakes(_EXPLAINED), *spread)]
    shown += [q for q in report.questions if q.id in analysis.get("cases", ())]
    run.write(files.EXPLANATIONS, explain_stored(run, network, reading_of(run, model), shown, data))

    main = figures.pop(splits.report_split)
    result = judge.result(splits.report_split, main, dropped, warnings)
    intervals = {group: report.interval(group) for group in main["groups"]}
    run.write(files.RESULT, result | {"group_intervals": intervals, "splits": figures})
