"""`train probe --folds 5` and `compare` against scikit-learn, as whole processes, in CPU time.

    python -m benchmarks.folds VIDEOS CLASSES

The classes are generated. Both sides read one store and choose a penalty within each fold.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import CHECKOUT
from benchmarks.probe import write_store

_SCIKIT_LEARN = """
import json, sys
import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
import reelcache

job, store, *stages = sys.argv[1:]
data, accuracies = reelcache.open(store).dataset("clips"), []
rows = list(data.annotations.questions.values())
y = np.array([row.label for row in rows])
options = {"scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False}
model = make_pipeline(StandardScaler(), LogisticRegressionCV(**options))
for stage in stages:
    x = data[stage].batch(row.media[0] for row in rows).mean((1, 2), np.float32)
    accuracies.append(100 * np.mean(cross_val_predict(model, x, y, cv=5) == y))
if job == "train":  # it also keeps a model of all rows
    model.fit(x, y)
print(json.dumps({"accuracy": max(accuracies)}))
"""


def _measure(name: str, *arguments: object) -> None:
    words, before = [sys.executable, *map(str, arguments)], os.times()
    printed = subprocess.run(words, cwd=CHECKOUT, check=True, capture_output=True).stdout
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    print(f"{name}: {seconds:.1f} s, {json.loads(printed)['accuracy']:.1f}%", flush=True)


def main(videos: int, classes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store, stages = Path(folder, "store"), ("appearance", "image")
        write_store(store, videos, classes, stages)
        common = ("--store", store, "--dataset", "clips", "--json")
        train = ("-m", "reelcache", "train", "probe", *common, "--folds", 5)
        train += ("--set", f"stages={stages[0]}")
        _measure("train", *train, "--out", Path(folder, "run"))
        _measure("train, plain", *train, "--set", "plain=true", "--out", Path(folder, "plain"))
        _measure("train, scikit-learn", "-c", _SCIKIT_LEARN, "train", store, stages[0])
        _measure("compare", "-m", "reelcache", "compare", *common, "--out", Path(folder, "a.html"))
        _measure("compare, scikit-learn", "-c", _SCIKIT_LEARN, "compare", store, *stages)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
