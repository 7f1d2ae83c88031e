"""Commands that look after a store: ls, verify, copy, gc, erase and doctor."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from reelcache.features.common.errors import some
from reelcache.pipelines.cli.output import (
    Json,
    Names,
    StoreArgument,
    print_failures,
    print_json,
    print_table,
    say,
    split_names,
)

app = typer.Typer()

_SHOWN_DIGITS = 12


@app.command()
def ls(store: StoreArgument, json: Json = False) -> None:
    """List a store's datasets and stages, with sizes, settings and provenance."""
    from reelcache.features.store import listing

    result = listing.ls(store)
    if json:
        return print_json(result)
    folders = {(entry["stage"], entry["fingerprint"]): entry for entry in result["fingerprints"]}
    for name, dataset in result["datasets"].items():
        if "problem" in dataset:
            say(f"{name}: {dataset['problem']}\n")
            continue
        counts = f"{dataset['media']:,} media, {dataset['questions']:,} questions"
        say(f"{name} ({dataset['kind']}, format {dataset['format']}): {counts}")
        if dataset["sources"]:
            say(f"  from {some(dataset['sources'])}")
        for stage, entry in dataset["stages"].items():
            _print_stage(stage, entry, folders.get((stage, entry["fingerprint"])))
        say("")
    unused = [entry for entry in result["fingerprints"] if not entry["datasets"]]
    for entry in unused:
        name = f"{entry['stage']}/{entry['fingerprint'][:_SHOWN_DIGITS]}"
        say(f"In no dataset: {name}, {decimal(entry['bytes'])}  {_words(entry['identity'] or {})}")
    if not (result["datasets"] or unused):
        say("The store is empty.")
    return None


def _print_stage(stage: str, entry: dict[str, Any], folder: dict[str, Any] | None) -> None:
    facts = [f"{entry['items']:,} items"]
    if entry["failed"]:
        facts.append(f"{entry['failed']:,} failed")
    if folder and folder["arrays"]:
        main = next(iter(folder["arrays"].values()))
        shape = "×".join(str(size or "n") for size in main["shape"])
        facts += [f"{shape} {main['dtype']}", decimal(folder["bytes"])]
    if entry["random_weights"]:
        facts.append("RANDOM WEIGHTS, for benchmarks only")
    say(f"  {stage}/{entry['fingerprint'][:_SHOWN_DIGITS]}: {', '.join(facts)}")
    details = [("settings", entry["settings"]), ("tuned on", entry["tuned_on"])]
    ways = folder["provenances"] if folder else []
    for way in ways:
        share = f"{way['rows']:,} rows " if len(ways) > 1 else ""
        details.append((f"{share}made with", way["provenance"]))
    for label, values in details:
        if values:
            say(f"    {label}: {_words(values)}")


def _words(values: dict[str, Any]) -> str:
    return " ".join(
        _words(value) if isinstance(value, dict) else f"{key}={value}"
        for key, value in values.items()
        if value not in (None, {}, [])
    )


@app.command()
def verify(
    store: StoreArgument,
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Mark lost rows, so that `extract` computes them again."),
    ] = False,
    json: Json = False,
) -> None:
    """Check every byte of a store, and name what is damaged or missing."""
    from reelcache.features.store import verification

    result = verification.verify(store, repair=repair)
    if json:
        print_json(result)
    else:
        for entry in result["damage"]:
            say(f"{entry['path']}: {entry['problem']}")
        for item in result["items"]:
            say(f"lost: {item['stage']} of {item['id']} in dataset {item['dataset']}")
        for path in result["unfinished"]:
            say(f"{path}: a part without a manifest, being written or abandoned")
        if result["damage"] and not repair:
            say("Run this again with --repair, and then `extract` to recompute what is lost.")
        elif result["damage"] or result["items"]:
            say("Run `extract` again: it computes just what is lost.")
        else:
            say("The store is intact.")
    raise typer.Exit(0 if result["ok"] else 1)


@app.command()
def copy(
    store: StoreArgument,
    destination: Annotated[str, typer.Argument(help="The store to copy into, new or not.")],
    dataset: Annotated[
        list[str] | None, typer.Option(help="Only this dataset. May be repeated.")
    ] = None,
    stages: Annotated[Names, typer.Option(metavar="A,B", help="Only these stages.")] = None,
    splits: Annotated[Names, typer.Option(metavar="A,B", help="Only these splits.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Where the stores disagree, the copied version wins.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy or merge a store into another, checking what is copied. A rerun resumes."""
    from reelcache.features.store import copying

    result = copying.copy(
        store,
        destination,
        datasets=dataset or (),
        stages=split_names(stages),
        splits=split_names(splits),
        replace=replace,
    )
    if json:
        print_json(result)
    else:
        say(f"Copied {result['rows']:,} rows. Datasets: {', '.join(result['datasets']) or 'none'}.")
        print_failures(result["failures"])
    raise typer.Exit(1 if result["failures"] else 0)


@app.command()
def gc(
    store: StoreArgument,
    dataset: Annotated[
        list[str] | None, typer.Option(help="Remove this dataset, and the rows that only it uses.")
    ] = None,
    fingerprint: Annotated[
        list[str] | None, typer.Option(help="Remove these features, as `ls` names them.")
    ] = None,
    orphans: Annotated[
        bool, typer.Option("--orphans", help="Remove the rows that no dataset uses.")
    ] = False,
    ignore_runs: Annotated[
        bool, typer.Option("--ignore-runs", help="Remove them even if runs were trained on them.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Go ahead. Without it, nothing is removed.")
    ] = False,
    json: Json = False,
) -> None:
    """Remove the named datasets and fingerprints, and parts that were abandoned a day ago."""
    from reelcache.features.store import removal

    result = removal.gc(
        store,
        datasets=dataset or (),
        fingerprints=fingerprint or (),
        orphans=orphans,
        ignore_runs=ignore_runs,
        yes=yes,
    )
    if json:
        print_json(result)
    elif result["entries"]:
        rows = [(e["path"], decimal(e["bytes"]), e["reason"]) for e in result["entries"]]
        print_table(["path", "size", "why"], rows)
        say("Removed." if yes else "Nothing was removed. Add --yes to go ahead.")
    else:
        say("There is nothing to remove.")


@app.command()
def erase(
    store: StoreArgument,
    dataset: Annotated[Names, typer.Option(help="The dataset in which --id is looked up.")] = None,
    id: Annotated[Names, typer.Option(help="The id of a video to erase.")] = None,
    file: Annotated[
        list[Path] | None, typer.Option(help="A video's file, in place of --id.")
    ] = None,
    digest: Annotated[Names, typer.Option(help="A file's digest, in place of --id.")] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Go ahead. Without it, nothing is erased.")
    ] = False,
    json: Json = False,
) -> None:
    """Erase a video's rows for good: of every stage, segment, dataset and version."""
    from reelcache.features.store import erasure

    result = erasure.erase(
        store, datasets=dataset or (), ids=id or (), files=file or (), digests=digest or (), yes=yes
    )
    if json:
        return print_json(result)
    for name, ids in result["items"].items():
        say(f"In {name}: {some(ids, 20)}")
    for folder, count in result["rows"].items():
        say(f"{folder}: {count:,} rows")
    for path in result["unreadable_parts"]:
        say(f"{path}: an unfinished or damaged part, which may have some")
    if not (result["rows"] or result["unreadable_parts"]):
        say("The store has no rows of it to erase.")
    else:
        say("Erased." if yes else "Nothing was erased. Add --yes to go ahead; it cannot be undone.")
    if shared := result["shared_with"]:
        say(f"Some imported rows stay, since {some(shared)} have them too. Name those as well.")
    if result["runs"]:
        say(f"Runs on these datasets: {some(result['runs'], 20)}")
    say("This does not reach:")
    for line in result["out_of_reach"]:
        say(f"  - {line}")
    return None


@app.command()
def doctor(
    store: Annotated[str | None, typer.Argument(help="A store whose permissions to check.")] = None,
    json: Json = False,
) -> None:
    """Check this machine's devices, decoders and weights, and a store's permissions."""
    from reelcache.pipelines import diagnosis

    result = diagnosis.doctor(store)
    if json:
        print_json(result)
    else:
        print_table(["check", "status", "detail"], [check.values() for check in result["checks"]])
    raise typer.Exit(0 if result["ok"] else 1)
