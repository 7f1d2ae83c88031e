"""Made-up feature files in the published layouts."""

import pickle
from types import SimpleNamespace

import h5py
import numpy as np

from reelcache.features.datasets import read_questions
from tests.features.published import write_causal_vidqa
from tests.features.word_pieces import word_pieces

VIDEOS = ["4010069381", "2435100235", "13884293626"]


def noise(*shape):
    """float32 values that float16 holds exactly."""
    return np.random.default_rng(shape).uniform(1, 2, shape).astype(np.float16).astype(np.float32)


def write_h5(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def bert_features(questions, tokens=37):
    feat, tokenizer = noise(len(questions), 5, tokens, 4), word_pieces()
    for row, question in zip(feat, questions, strict=True):
        for sequence, choice in zip(row, question.choices, strict=True):
            sequence[len(tokenizer.encode(question.text, choice)) :] = 0
    return feat


def chain(tokens):
    """A parse in which each word hangs from the one before it, within its sentence."""
    words = np.cumsum([2 if t in ("[CLS]", "[SEP]") else not t.startswith("##") for t in tokens])
    real = np.array([token not in ("[CLS]", "[SEP]") for token in tokens])
    linked = (abs(words - words[:, None]) <= 1) & real & real[:, None]
    return (linked | np.eye(len(tokens), dtype=bool)).astype(float)


def causal_vidqa_files(root):
    """The feature files list the videos in reverse, and only the first video has tags."""
    videos = ["z_a_000001_000011", "-b_000005_000015"]
    annotations = read_questions(write_causal_vidqa(root, valid=videos)).annotations
    appearance, motion = noise(2, 8, 16, 4), noise(2, 8, 4)
    visual, textual = root / "visual_feature", root / "text_feature"
    write_h5(visual / "appearance_feat.h5", resnet_features=appearance)
    write_h5(visual / "motion_feat.h5", resnet_features=motion)
    tags = {f"{videos[0]}/person_1": noise(4), f"{videos[0]}/cup_1": -noise(4)}
    write_h5(visual / "ROI_text.h5", **tags)
    (visual / "idx2vid.pkl").write_bytes(pickle.dumps(videos[::-1]))

    text, lengths, spellings, graphs = {}, {}, {}, {}
    for video, values in zip(videos, noise(2, 36, 30, 4), strict=True):
        questions = [annotations.questions[f"{video}_{item}"] for item in range(6)]
        inputs = [(q.text,) for q in questions] + [
            (q.text, c) for q in questions for c in q.choices
        ]
        tokens = [word_pieces().encode(*sentences).tokens for sentences in inputs]
        text[video] = values  # BERT's output does not end in zeros: the lengths say where it ends
        lengths[video] = np.array([len(sequence) for sequence in tokens])
        spellings[video] = (tokens, ["".join(sentences) for sentences in inputs])
        graphs[video] = [chain(sequence) for sequence in tokens]
    write_h5(textual / "text_seq.h5", **text)
    pickles = {"text_seq_length": lengths, "token_org": spellings, "bert_adj_dict": graphs}
    for name, value in pickles.items():
        (textual / f"{name}.pkl").write_bytes(pickle.dumps(value))
    arrays = {"appearance": appearance, "motion": motion, "text": text}
    return SimpleNamespace(root=root, videos=videos, **arrays, **pickles)
