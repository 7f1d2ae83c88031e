"""How well near copies are told, on HMDB51 or J-HMDB clips, whose names show their recording.

python -m benchmarks.evidence.near_copies STORE DATASET [DATASET ...]
"""

import sys
from pathlib import PurePosixPath

import numpy as np

import reelcache
from reelcache.train.data.splits import Fold
from reelcache.train.leakage import near_copies


def recording(question):
    return PurePosixPath(question.media[0]).name.rpartition(f"_{question.label}_")[0]


def main(store, *names):
    """In five random folds of each dataset, with the labels and without them."""
    for with_labels in (True, False):
        found = {True: [], False: []}
        for data in map(reelcache.open(store).dataset, names):
            rows = [q for q in data.annotations.questions.values() if q.media[0] in data.ids]
            rows = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))]
            of = {row.id: recording(row) for row in rows}
            rows = [row if with_labels else row._replace(label="any") for row in rows]
            for fold in range(5):
                training = [row for n, row in enumerate(rows) if n % 5 != fold]
                held, seen = rows[fold::5], {of[row.id] for row in training}
                copies = near_copies(data.stages, data, [Fold("", training, held)]).originals
                for row in held:
                    found[of[row.id] in seen].append(row.media[0] in copies)
        print("With classes:" if with_labels else "Without:")
        for is_seen, flags in found.items():
            print(f"  recording in training: {is_seen}; {sum(flags)} of {len(flags)} are counted")


if __name__ == "__main__":
    main(*sys.argv[1:])
