"""Tiny made-up datasets in the published layouts."""

import csv
import json
import pickle

NEXTQA_HEADER = "video,frame_count,width,height,question,answer,qid,type,a0,a1,a2,a3,a4".split(",")  # noqa: SIM905
WORDS = ["dog", "cat", "boy", "girl", "ball", "runs", "jumps", "sits", "red", "blue"]
SECTIONS = {
    "descriptive": ["answer"],
    "explanatory": ["answer"],
    "predictive": ["answer", "reason"],
    "counterfactual": ["answer", "reason"],
}


def phrase(seed, length):
    return " ".join(WORDS[(seed * 7 + i * 3) % len(WORDS)] for i in range(length))


def write_rows(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def nextqa_rows(videos, per_video=2):
    rows = []
    for video in videos:
        for qid in range(per_video):
            n = len(rows)
            choices = [phrase(n + k, 1 + (n + k * k) % 4) for k in range(5)]
            type = ["CW", "TN", "DO"][n % 3]
            rows.append(
                [video, 300, 640, 480, f"why {phrase(n, 2 + n)}", n % 5, qid, type, *choices]
            )
    return rows


def write_nextqa(root, **videos_by_split):
    for split, videos in videos_by_split.items():
        write_rows(root / f"{split}.csv", [NEXTQA_HEADER, *nextqa_rows(videos)])
    return root


def write_causal_vidqa(root, **videos_by_split):
    """Item i of every video has the answer i % 5. Test videos are unlabelled."""
    (root / "split").mkdir(parents=True)
    for split, videos in videos_by_split.items():
        (root / "split" / f"{split}.pkl").write_bytes(pickle.dumps(list(videos)))
        for video in videos:
            texts, answers, item = {}, {}, 0
            for section, fields in SECTIONS.items():
                texts[section] = {"question": f"Why is [person_1] {phrase(item, 2)}?"}
                answers[section] = {}
                for field in fields:
                    texts[section][field] = [f"The {phrase(item + k, 1 + k)}." for k in range(5)]
                    answers[section][field] = -1 if split == "test" else item % 5
                    item += 1
            write_json(root / "QA" / video / "text.json", texts)
            write_json(root / "QA" / video / "answer.json", answers)
    return root


def write_pacs(root):
    objects = {
        f"object000{n}": {"bounding_box": [320, 180, 960, 720], "materials": ["wood"]}
        for n in range(6)
    }
    files = {
        "objects": objects,
        "val_data": {"object0001_object0000": {"question0001": {"text": "Heavier?", "label": 1}}},
        "val_data_mat": {"object0001_object0000": {"q0001": {"text": "Wood?", "label": 0}}},
        "test_data": {"object0002_object0003": {"question0001": {"text": "Heavier?"}}},
    }
    for name, document in files.items():
        write_json(root / "json" / f"{name}.json", document)
    return root
