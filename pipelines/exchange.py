"""`reelcache import` and `reelcache export`: the field's feature files into and out of a store."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace as with_fields
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Annotations, Question, Source
from reelcache.features.common.errors import Error, MediaError, UsageError, some
from reelcache.features.common.folders import new_folder, user_path
from reelcache.features.common.progress import notify, progress
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.datasets import dataset_kind, read_annotations, with_files
from reelcache.features.exchange import captions, subtitles
from reelcache.features.exchange.incoming import Incoming, StagePlan
from reelcache.features.exchange.layouts import feature_files, open_files, write_layout
from reelcache.features.exchange.outgoing import Export
from reelcache.features.store import Dataset, DatasetWriter, Store
from reelcache.features.store.sources import source_path
from reelcache.features.tables.files import TABLE_SUFFIXES
from reelcache.features.tables.table import mapped_columns, read_table
from reelcache.pipelines.extraction.hashing import hash_files


def import_features(
    source: str | Path | Source,
    files: str | Path | Iterable[str | Path],
    store: str | Path,
    name: str,
    *,
    language: str | None = None,
    tokenizer: str | Path = "google-bert/bert-base-uncased",
    labels: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    header: str | Sequence[str] | None = None,
    split: str | None = None,
    videos: str | Path | None = None,
    source_name: str | None = None,
    add: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """Store the features, captions or subtitles of `files`, with the annotations of `source`.

    Without `files`, they are the subtitles beside the videos.
    """
    paths = list(map(user_path, [files] if isinstance(files, str | Path) else files))
    spoken = [path for path in paths if _has_subtitles(path)]
    if language and paths and not spoken:
        raise UsageError("--language chooses among subtitles, and none were named.")
    tables = {p: read_table(p, columns) for p in paths if p.suffix.lower() in TABLE_SUFFIXES}
    mapped = {ours for t in tables.values() for ours in mapped_columns(t.header, columns or {})}
    if isinstance(source, Source):  # read already, and perhaps cut down
        found, source = source, source.videos
    elif user_path(source).is_file() and subtitles.find([user_path(source)]):
        raise UsageError(
            f"{source} holds subtitles. Name the videos first, or their folder or table, and the "
            "subtitles after them. Those that lie beside the videos need not be named."
        )
    else:
        found = read_annotations(
            source, labels, columns, spare_columns=mapped, header=header or (), split=split
        )
    with ExitStack() as stack:
        others = [path for path in paths if path not in tables and path not in spoken]
        incoming = open_files(others, found, str(tokenizer), stack)
        if tables:
            incoming.append(captions.read(list(tables.values()), found.annotations))
        data = _opened(store, name)
        found, digests = _with_digests(found, user_path(source), videos, data)
        if spoken or not paths:
            incoming.append(read_subtitles(spoken or [found.videos], found, language))
        plans = _merged_plans(incoming)
        annotations = _covered(found.annotations, plans, data.annotations.questions if data else {})
        with DatasetWriter(
            Store.create(store),
            name,
            annotations,
            replace,
            source=user_path(source),
            source_name=source_name,
            videos=str(found.videos.absolute()) if digests else "",
            add=add,
            digests=digests,
            others=found.others,
        ) as writer:
            result = _write(writer, annotations, plans, incoming)
    notes = [*found.notes, *(note for file in incoming for note in file.notes)]
    notes += [
        f"{file.path.name}: {len(file.ignored):,} ids are not in the source, and are left out: "
        f"{some(file.ignored, 3)}."
        for file in incoming
        if file.ignored
    ]
    for note in notes:
        notify(note)
    return {"dataset": name, **result, "notes": notes}


def _has_subtitles(path: Path) -> bool:
    """A folder that also holds features stands for those."""
    holds_features = feature_files(path) and path.is_dir()
    return not holds_features and bool(subtitles.find([path]))


def read_subtitles(paths: Sequence[Path], source: Source, language: str | None) -> Incoming:
    """Of these files and folders."""
    if not (files := subtitles.find(paths)):
        raise UsageError(
            f"No features were named, and {paths[0]} holds no .srt or .vtt files. Give the files "
            "of features or subtitles, or a table of captions."
        )
    return subtitles.read(files, source, language, _file_end)


def _file_end(path: Path) -> float | None:
    """Of all its streams. None if it cannot be read, which `extract` would report."""
    from reelcache.extract.media.container import ffmpeg_errors
    from reelcache.extract.media.packets import PacketIndex

    for kind in ("audio", "video"):
        with suppress(MediaError), ffmpeg_errors():
            index = PacketIndex(path, kind)
            with index.container, closing(index.read()) as packets:
                deque(packets, maxlen=0)
            return index.file_end
    return None


def _merged_plans(incoming: Sequence[Incoming]) -> dict[str, StagePlan]:
    """Several files may fill one stage, as NExT-QA's splits do, if they hold the same kind."""
    plans: dict[str, StagePlan] = {}
    firsts: dict[str, Path] = {}
    for file in incoming:
        for stage, plan in file.stages.items():
            merged = plans.get(stage, plan._replace(ids=[]))
            first = firsts.setdefault(stage, file.path)
            if (merged.identity, merged.info) != (plan.identity, plan.info):
                raise UsageError(
                    f"{first} and {file.path} hold different kinds of {stage} features "
                    f"({merged.identity} and {plan.identity}). Import them under two names."
                )
            plans[stage] = merged._replace(ids=merged.ids + plan.ids)
    return plans


def _with_digests(
    found: Source, path: Path, videos: str | Path | None, data: Dataset | None
) -> tuple[Source, dict[str, dict[str, str]]]:
    """Next month's table may have this month's names and words: its videos tell the two apart.

    They are looked for where the dataset last had those of this path, unless `videos` is given.
    """
    if dataset_kind(found.annotations.kind).is_published and videos is None:
        return found, {}
    for old in data.catalog.version.sources if data and not found.files else ():
        if old.path == source_path(path) and old.videos:
            found = with_fields(found, videos=Path(old.videos))
    found = with_files(found, videos)
    return found, hash_files(found, found.files).digests


def _opened(store: str | Path, name: str) -> Dataset | None:
    """The writer reports a dataset that does not open, or settles its conflict."""
    with suppress(Error):
        return Store.open(store).dataset(name)
    return None


def _covered(
    annotations: Annotations, plans: dict[str, StagePlan], listed: Mapping[str, Question]
) -> Annotations:
    """Without the annotation files that no feature is for: a split not imported is absent.

    The questions that the dataset has `listed` already stay.
    """
    ids = {(plan.per, id) for plan in plans.values() for id in plan.ids}
    origins = {
        question.origin
        for question in annotations.questions.values()
        if question.id in listed
        or ("media", question.media[0]) in ids
        or ("text", question.texts[0].id) in ids
    }
    origins |= {question.origin for question in listed.values()}
    questions = {id: q for id, q in annotations.questions.items() if q.origin in origins}
    if len(questions) == len(annotations.questions):
        return annotations
    media = {id: annotations.media[id] for question in questions.values() for id in question.media}
    return with_fields(annotations, media=media, questions=questions)


def _write(
    writer: DatasetWriter,
    annotations: Annotations,
    plans: dict[str, StagePlan],
    incoming: Sequence[Incoming],
) -> dict[str, Any]:
    wanted = {"media": set(annotations.media), "text": {text.id for text in annotations.texts()}}
    for stage, plan in plans.items():
        # Features from random weights or a tuned encoder must not pass for others of their shape.
        identity = plan.identity | ({"info": dict(plan.info)} if plan.info else {})
        writer.add_stage(stage, identity, plan.per, plan.info)
    outcomes: dict[str, dict[str, str]] = {stage: {} for stage in plans}
    earlier, failures = {stage: writer.earlier_ids(stage) for stage in plans}, []
    for file in incoming:
        total = sum(len(plan.ids) for plan in file.stages.values())
        with progress(file.path.name, total, "rows") as advance:
            for stage, id, result in file.arrivals:
                if id not in wanted[plans[stage].per]:
                    continue
                if file.is_partial and isinstance(result, Absent) and id in earlier[stage]:
                    continue
                if isinstance(result, Failure):
                    writer.fail(stage, id, result.reason)
                    failures.append({"id": id, "reason": f"{stage}: {result.reason}"})
                    outcomes[stage].setdefault(id, "failed")
                    advance()
                    continue
                is_new = writer.add(stage, id, result)
                if is_new and outcomes[stage].get(id, "failed") != "failed":
                    raise UsageError(
                        f"{file.path} and an earlier file give {id} different {stage} features. "
                        "Import them under two names."
                    )
                kind = "imported" if is_new else "cached"
                outcomes[stage][id] = "absent" if isinstance(result, Absent) else kind
                advance(not isinstance(result, Absent))
    stages = {}
    for stage, arrived in outcomes.items():
        by_id = dict.fromkeys(earlier[stage] & wanted[plans[stage].per], "cached") | arrived
        counts = dict.fromkeys(("imported", "cached", "absent", "failed"), 0)
        counts |= Counter(by_id.values())
        stages[stage] = {**counts, "missing": len(wanted[plans[stage].per]) - len(by_id)}
    return {"stages": stages, "failures": failures}


def export_features(
    store: str | Path, dataset: str, layout: str, out: str | Path
) -> dict[str, Any]:
    """Write a dataset in a published layout. An item without a row is left out, not zeroed."""
    data = Store.open(store).dataset(dataset)
    out = user_path(out)
    warnings = data.check_rows(data.stages)
    with new_folder(out) as folder:
        export = Export(data, folder)
        write_layout(layout, export)
    notes = warnings + export.notes
    notes += [
        f"{len(ids):,} items have no {stage}, and are left out: {some(ids, 3)}."
        for stage, ids in export.skipped.items()
    ]
    if random := [name for name, stage in data.stages.items() if stage.info.get("random_weights")]:
        notes.append(f"From random weights, and good only for benchmarks: {some(random)}.")
    for note in notes:
        notify(note)
    files = {"zarr": [out], "npy": sorted(out.iterdir())}.get(layout) or sorted(out.rglob("*.*"))
    return {
        "layout": layout,
        "files": [str(file) for file in files],
        "skipped": {stage: len(ids) for stage, ids in export.skipped.items()},
        "notes": notes,
    }
