"""Whether `lm` answers what only the words tell, on generated speech. Needs espeak-ng.

Each sound says where a thing was put. The question names the thing, and offers four places.
"""

import csv
import tempfile
from pathlib import Path

import numpy as np

import reelcache
from benchmarks.support.speech import record, stored_lines

THINGS = ["keys", "letter", "camera", "money", "ticket", "picture"]
PLACES = ["kitchen", "garden", "office", "bedroom", "car", "garage", "library", "station"]
FORMS = ["I left the {} in the {}.", "She put the {} in the {}.", "We found the {} in the {}."]
SIZES = {"train": 64, "val": 16, "test": 48}


def write_table(path: Path, rows: list[dict]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def generate(folder: Path) -> list[dict]:
    """No sentence is spoken twice."""
    random, rows = np.random.default_rng(0), []
    facts = random.permutation([(f, t, p) for f in FORMS for t in THINGS for p in PLACES])
    splits = [name for name, size in SIZES.items() for _ in range(size)]
    for number, (split, (form, thing, place)) in enumerate(zip(splits, facts, strict=False)):
        record(folder / f"{number}.wav", [1, str(form).format(thing, place), 1])
        others = random.permutation([other for other in PLACES if other != place])[:3]
        choices = random.permutation([place, *others]).tolist()
        row = {"video": f"{number}.wav", "question": f"Where is the {thing}?", "split": split}
        rows.append(row | {f"a{n}": c for n, c in enumerate(choices)} | {"answer": place})
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, store = Path(name), Path(name, "store")
        rows = generate(folder)
        tested = [row for row in rows if row["split"] == "test"]
        swapped = [row | {"video": tested[n - 1]["video"]} for n, row in enumerate(tested)]
        table, run = write_table(folder / "all.csv", rows), folder / "run"
        reelcache.extract_features(table, store, name="d", recipe="modern", stages=["transcript"])
        reelcache.train_model("lm", store, "d", run, report=False)
        data = reelcache.open(store).dataset("d")
        print("| Sound | `lm` | The first choice that the transcript names |\n|---|---|---|")
        for sound, test in (("Its own", tested), ("Another question's", swapped)):
            asked = write_table(folder / "asked.csv", test)
            answers = reelcache.predict(run, asked, store=store)["predictions"]
            right = []
            for row, answer in zip(test, answers, strict=True):
                said = " ".join(line.text for line in stored_lines(data, row["video"])).lower()
                choices = [row[f"a{n}"] for n in range(4)]
                guesses = choices[np.argmax(answer["probabilities"])], max(choices, key=said.count)
                right.append([guess == row["answer"] for guess in guesses])
            print("| {} | {:.1%} | {:.1%} |".format(sound, *np.mean(right, 0)))


if __name__ == "__main__":
    main()
