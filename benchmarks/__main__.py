"""Runs the benchmarks and prints one Markdown table."""

import argparse
import importlib

from benchmarks.harness import Comparison

NAMES = (
    "decoding",
    "extraction",
    "timelines",
    "captions",
    "transcript",
    "engine",
    "store",
    "videoqa",
    "probe",
    "lm",
    "epoch",
    "pacs",
    "memory_cap",
    "extraction_memory",
    "exchange",
    "growth",
    "scale",
    "commands",
)


def _table_row(row: Comparison) -> str:
    against = ["", ""]
    if row.baseline_seconds is not None:
        ratio = row.baseline_seconds / row.seconds
        against = [f"{row.baseline}: {row.baseline_seconds:.3g} s", f"{ratio:.2f}×"]
    return f"| {' | '.join([row.work, f'{row.seconds:.3g} s', *against, row.note])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="small inputs, to check that all runs")
    arguments = parser.parse_args()
    print("| Work | reelcache | Baseline | Ratio | Note |\n|---|---|---|---|---|")
    for name in arguments.names or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        for row in module.run(arguments.device, arguments.quick):
            print(_table_row(row), flush=True)


if __name__ == "__main__":
    main()
