import csv
import io
import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import read_questions, read_source
from reelcache.features.datasets.splitting import hold_out
from tests.features.published import touch, write_rows

HEADER = ["video", "question", "a0", "a1", "a2", "answer", "split"]
ROWS = [
    ["007.mp4", 'Who says "hi", and why?', "None", "NA", "Zoë", "0", "train"],
    ["sub/b.mp4", "What falls; then?", "a cup", "a key", "", "1", "train"],
    ["c.mp4", "What is left?", "all", "NA", "None", "2", "val"],
    ["d.mp4", "Which is absent?", "None", "NA", "null", "1", "val"],
]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "questions.csv"

    def read(content):
        text = content if isinstance(content, str | bytes) else as_csv(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_questions(path).annotations

    return read


def answers(annotations):
    return [question.answer for question in annotations.questions.values()]


def with_answers(*written, heading="answer"):
    header = [*HEADER[:5], heading, "split"]
    return [header, *([*row[:5], cell, row[6]] for row, cell in zip(ROWS, written, strict=True))]


def test_a_clean_file(read):
    annotations = read([HEADER, *ROWS])
    first, second, *_ = annotations.questions.values()
    assert annotations.kind == "choices"
    assert list(annotations.media) == ["007.mp4", "sub/b.mp4", "c.mp4", "d.mp4"]
    assert (first.text, first.choices) == ('Who says "hi", and why?', ("None", "NA", "Zoë"))
    assert second.choices == ("a cup", "a key")
    assert answers(annotations) == [0, 1, 2, 1]


CLEAN = as_csv([HEADER, *ROWS])
SAVED = {
    "semicolons": as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs": as_csv([HEADER, *ROWS], delimiter="\t"),
    "all quoted": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "headers": [[" Video ID", "QUESTION ", "A 0", "a_1", "A2", "Answer", "Split"], *ROWS],
    "lettered": [["video", "question", "A", "B", "C", "answer", "split"], *ROWS],
    "reordered": [row[::-1] for row in [HEADER, *ROWS]],
    "extra columns": [["", *HEADER, "Notes", ""], *(["1", *row, "x", ""] for row in ROWS)],
    "empty rows": [[], HEADER, [""] * 7, *ROWS[:2], [], [" "], *ROWS[2:], [""] * 7],
    "title": 'sep=,\nMy 5" video, question set\n\n' + CLEAN,
    "joined files": [HEADER, *ROWS[:2], HEADER, *ROWS[2:]],
    "spaces": [HEADER, *([f" {cell}\xa0" for cell in row] for row in ROWS)],
    "windows paths": CLEAN.replace("sub/b", ".\\sub\\b"),
    "split names": CLEAN.replace(",val", ",Validation").replace(",train", ",TRAIN"),
    "letters": with_answers("A", "b", "(C)", "B."),
    "texts": with_answers("None", "A Key", "None", "NA"),
    "headings": with_answers("a0", "a1", "a2", "a1"),
    "floats": with_answers("0.0", "1.0", "2.0", "1.0"),
    "exponents": with_answers("0E+00", "1.00E+00", "2,00E+00", "1e+00"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "decomposed accents": CLEAN.replace("ë", "e\u0308"),
    "mixed": with_answers("0", "a key", "C", "1"),
    "from one": with_answers("1", "2", "3", "2", heading="answer_from_1"),
    "all from one": [
        ["video", "question", "a1", "a2", "a3", "answer", "split"],
        *with_answers("1", "2", "3", "2")[1:],
    ],
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    assert read(SAVED[form]) == read(CLEAN)


COUNTS = [["v.mp4", f"How many {n}?", "1", "2", "0", str(n % 3)] for n in range(4)]
REFUSED = {
    "row 2: answer 1 is 'NA' if answers count from 0, and 'None' if": with_answers(1, 1, 2, 1),
    "row 3: answer 2 is out of range.*answer_from_1": with_answers(1, 2, 3, 2),
    "row 4: answer 7 is out of range": with_answers(0, 1, 7, 1),
    "row 3: answer 'a kye' names none": with_answers("None", "a kye", "None", "NA"),
    "row 2: answer '0' is ambiguous": [HEADER[:-1], *COUNTS],
    "answer '.' is ambiguous": [HEADER[:-1], *COUNTS * 3, ["v.mp4", "Typo?", "3", "4", "5", "2"]],
    "row 2: answer 'A' is ambiguous": [HEADER[:-1], ["v.mp4", "Grade?", "B", "A", "C", "A"]],
    "row 6: the header has 7 cells, and this row 8": CLEAN + "e.mp4,Who, then?,a,b,c,0,val\n",
    "row 2: the header has 4 cells, and this row 5": "video,question,a0,a1\nv,Ah, why?,a,\n",
    "no question column": CLEAN.replace("question", "prompt"),
    "positions among o0, o1, o2.*--column a0=o0": CLEAN.replace("a0,a1,a2", "o0,o1,o2"),
    "row 6: the header has 7 cells, and this row 2": CLEAN + "Total,4\n",
    "row 6: its double quotes": CLEAN + 'e.mp4,"Who,a,b,c,0,val\n',
    "row 6: a1 is empty": CLEAN + "e.mp4,Who?,a,,c,0,val\n",
    "row 6: it needs two or more": CLEAN + "e.mp4,Who?,a,,,0,val\n",
    "row 6: its question is empty": CLEAN + "e.mp4,,a,b,c,0,val\n",
    "row 4: its split is 'holdout'": CLEAN.replace("2,val", "2,holdout"),
    "row 1: two columns are both": CLEAN.replace("split", "Question"),
    "row 1: the choices a0, a1, a3 leave one out": CLEAN.replace("a2", "a3"),
    "limit is 10": [["video", "question", *(f"a{n}" for n in range(11))]],
    "no answer column": CLEAN.replace("answer", "label"),
    "no column video .*--column video=HEADING": CLEAN.replace("video", "clip"),
    "a header but no rows": [HEADER],
    "line 2: this is not UTF-8": CLEAN.encode("cp1252"),
    "line 1: this is not UTF-8": CLEAN.encode("utf-16"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_or_broken_names_its_row_and_cause(read, message):
    with pytest.raises(UsageError, match=message):
        read(REFUSED[message])


def test_the_heading_or_other_rows_settle_numeric_choices(read):
    assert answers(read([[*HEADER[:5], "answer_text"], *COUNTS])) == [2, 0, 1, 2]
    assert answers(read([[*HEADER[:5], "answer_from_0"], *COUNTS])) == [0, 1, 2, 0]
    colour = ["v.mp4", "Colour?", "red", "blue", ""]
    assert answers(read([HEADER[:-1], *COUNTS, [*colour, "blue"]])) == [2, 0, 1, 2, 1]
    assert answers(read([HEADER[:-1], *COUNTS, [*colour, "1"]])) == [0, 1, 2, 0, 1]


def test_empty_answers_are_unlabelled(read):
    assert answers(read(with_answers("0", "", "-1", "1"))) == [0, None, None, 1]


def test_ids_last_when_rows_are_inserted_or_reordered(read):
    twin = [*ROWS[0][:5], "1", "train"]
    before = read([HEADER, *ROWS, twin]).questions
    after = read([HEADER, twin, ["007.mp4", "New?", "a", "b", "", "0", "train"], *ROWS[::-1]])
    assert len(before) == 5
    assert before == {id: after.questions[id] for id in before}


def test_qids_are_ids_and_take_the_video_where_they_repeat(read):
    def ids(*qids):
        rows = [[*row, qid] for row, qid in zip([*ROWS[:2], ROWS[0]], qids, strict=False)]
        return list(read([[*HEADER, "qid"], *rows]).questions)

    assert ids("001", "01") == ["001", "01"]
    assert ids("1", "1") == ["007.mp4_1", "sub/b.mp4_1"]
    twins = read([[*HEADER, "qid"], [*ROWS[0], "1"], [ROWS[0][0], *ROWS[1][1:], "1"]]).questions
    assert [id[:-10] for id in twins] == ["007.mp4_1_"] * 2
    with pytest.raises(UsageError, match=r"row 4: .* questions\.csv, row 2"):
        ids("1", "2", "1")


def test_pairs_take_boxes_and_any_form_of_answer(read):
    header = ["video", "video2", "box", "box2", "question", "answer", "split"]
    rows = [
        ["a.mp4", "b.mp4", "0 0 0.5 1", "[0.1, 0.2, 0.3, 1.1]", "Heavier?", "b.mp4", "train"],
        ["a.mp4", "c.mp4", "0.5 0 1 1", "", "Softer?", "A", "train"],
    ]
    annotations = read([header, *rows])
    assert annotations.kind == "pairs"
    assert [(q.media, q.choices, q.answer) for q in annotations.questions.values()] == [
        (("a.mp4@0.0,0.0,0.5,1.0", "b.mp4"), (), 1),
        (("a.mp4@0.5,0.0,1.0,1.0", "c.mp4"), (), 0),
    ]
    assert annotations.media["b.mp4"].box == (0.1, 0.2, 0.3, 1)
    assert annotations.media["a.mp4@0.5,0.0,1.0,1.0"].path == "a.mp4"
    rows[1][2] = "10 20 300 400"
    with pytest.raises(UsageError, match=r"row 3: its box .* not pixels"):
        read([header, *rows])


def test_videos_are_found_beside_the_file_or_below_videos(tmp_path):
    names = ["007", "sub/b.mp4", "clip.mp4", "gone.mp4"]
    file = write_rows(tmp_path / "q.csv", [HEADER, *([name, *ROWS[0][1:]] for name in names)])
    touch(tmp_path, "007.mov", "7.mov", "sub/b.mp4", "clip.MP4", "other/gone.mp4")
    found = {id: files.video.name for id, files in read_source(file).files.items()}
    assert found == {"007": "007.mov", "sub/b.mp4": "b.mp4", "clip.mp4": found["clip.mp4"]}
    assert list(read_source(file, tmp_path / "other").files) == ["gone.mp4"]
    touch(tmp_path, "007.mp4")
    with pytest.raises(UsageError, match=r"any of 007\.mov, 007\.mp4"):
        read_source(file)


def test_a_folder_of_split_files(tmp_path):
    write_rows(tmp_path / "train.csv", [row[:-1] for row in [HEADER, *ROWS[:2]]])
    write_rows(tmp_path / "test.csv", [row[:-2] for row in [HEADER, *ROWS[2:]]])
    annotations = read_source(tmp_path).annotations
    assert [q.split for q in annotations.questions.values()] == ["train", "train", "test", "test"]
    assert answers(annotations) == [0, 1, None, None]


def test_without_a_split_column_videos_keep_their_side_as_rows_are_added(read):
    def sides(videos):
        rows = [[f"{v}.mp4", f"Q{n}?", "a", "b", "", n] for v in videos for n in range(2)]
        return {(q.media[0], q.split) for q in read([HEADER[:-1], *rows]).questions.values()}

    before, after = sides(range(200)), sides(range(300, -1, -1))
    assert len(before) == 200 and before <= after
    assert 30 <= sum(split == "val" for _, split in before) <= 50


VIDEOS = st.sampled_from("abcdefghijklmnop")


@given(st.lists(st.tuples(VIDEOS)) | st.lists(st.tuples(VIDEOS, VIDEOS)), st.randoms())
def test_no_video_is_on_both_sides_whatever_the_order(rows, rng):
    sides = dict(zip(rows, hold_out(rows, 0.2), strict=True))
    held, kept = ({v for row in rows if sides[row] is side for v in row} for side in (True, False))
    assert held.isdisjoint(kept)
    assert bool(kept) == bool(rows)
    if rows and len(rows[0]) == 1:
        assert None not in sides.values() and bool(held) == (len(set(rows)) > 1)
    rng.shuffle(rows)
    assert dict(zip(rows, hold_out(rows, 0.2), strict=True)) == sides


def test_connected_pairs_are_cut_where_it_loses_few_rows():
    ring = [(f"v{n}", f"v{(n + 1) % 100}") for n in range(100)]
    assert [hold_out(ring, 0.2).count(side) for side in (True, False, None)] == [20, 78, 2]
    assert hold_out(list(combinations("abcdefghij", 2)), 0.2).count(True) >= 3
    assert hold_out([("hub", f"v{n}") for n in range(9)], 0.2) == [False] * 9
    apart = [(f"a{n}", f"b{n}") for n in range(50)]
    assert None not in hold_out(apart, 0.2)
    assert hold_out(apart, 0.2, seed=1) != hold_out(apart, 0.2)


TEXT = st.text(st.sampled_from("ab ,;\t|\"'\né=#"), min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=2, max_size=10)), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(0, 99),
)
def test_any_text_survives_any_dialect_and_column_order(read, questions, delimiter, ending, seed):
    header = ["video", "question", "answer_from_0", *(f"a{n}" for n in range(10))]
    rows = [
        ["v.mp4", text, len(choices) - 1, *choices, *[""] * (10 - len(choices))]
        for text, choices in questions
    ]
    order = random.Random(seed).sample(range(13), 13)
    shuffled = [[row[column] for column in order] for row in [header, *rows]]
    found = read(as_csv(shuffled, delimiter=delimiter, lineterminator=ending)).questions.values()
    assert [(q.text, list(q.choices), q.answer) for q in found] == [
        (text, choices, len(choices) - 1) for text, choices in questions
    ]


@given(st.integers(0, len(CLEAN)), st.text(st.sampled_from('01-A,;"\n\r\0²٣. '), max_size=4))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, position, junk):
    try:
        annotations = read(CLEAN[:position] + junk + CLEAN[position + 1 :])
    except UsageError as error:
        assert "questions.csv" in str(error)
    else:
        for question in annotations.questions.values():
            assert question.answer in (None, *range(len(question.choices)))
