import json
from contextlib import suppress
from datetime import timedelta
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import read_annotations, read_questions, read_source
from tests.features.published import touch, write_json, write_rows

ROWS = [
    {"video": "a.mp4", "question": "Who?", "choices": ["Zoë", "None"], "answer": 0, "qid": 7},
    {"video": "b.mp4", "question": "What?", "choices": ["x", "y", "z"], "answer": 2, "qid": 8},
    {"video": "b.mp4", "question": "Why?", "choices": ["x", "y"], "answer": None, "qid": 9},
]


def save(path, rows):
    if path.suffix == ".parquet":
        pa.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        write_json(path, rows)
    elif path.suffix == ".jsonl":
        path.write_text("\ufeff" + "".join(json.dumps(row) + "\r\n\n" for row in rows))
    else:
        delimiter = "\t" if path.suffix == ".tsv" else ","
        write_rows(path, [list(rows[0]), *(row.values() for row in rows)], delimiter=delimiter)
    return path


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="t.csv", header=(), stated=None, **columns):
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            save(folder / name, content)
        return read_annotations(folder / name, columns=columns, header=header, split=stated)

    return read


def questions(source):
    return list(source.annotations.questions.values())


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_every_format_gives_the_same_questions(read, suffix):
    assert [(q.id, q.media, q.choices, q.answer) for q in questions(read(ROWS, f"t.{suffix}"))] == [
        ("7", ("a.mp4",), ("Zoë", "None"), 0),
        ("8", ("b.mp4",), ("x", "y", "z"), 2),
        ("9", ("b.mp4",), ("x", "y"), None),
    ]


@pytest.mark.parametrize(
    "choices",
    [
        [{"choice_id": 0, "choice": "x"}, {"choice_id": 1, "choice": "y"}],
        {"A": "x", "B": "y"},
        {"label": ["A", "B"], "text": ["x", "y"]},
    ],
)
def test_choices_may_be_objects(read, choices):
    [question] = questions(read([ROWS[0] | {"choices": choices, "answer": "y"}], "t.json"))
    assert (question.choices, question.answer) == (("x", "y"), 1)


def test_parquet_cells_are_read_as_their_writer_shows_them(tmp_path):
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    columns = {
        "video": [{"path": "a.mp4", "bytes": None}, {"path": "b.mp4", "bytes": None}],
        "label": [1, -1],
        "group": [b"yard", b"roof"],
        "start": pa.array([1019.6, None], pa.float32()),
        "end": pa.array([1020_500_000_000, 86400 * 10**9], pa.duration("ns")),
    }
    table = pa.table(
        columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pa.parquet.write_table(table, tmp_path / "t.parquet")
    assert [
        (q.id, q.label, q.group) for q in questions(read_annotations(tmp_path / "t.parquet"))
    ] == [
        ("a.mp4#t=1019.6,1020.5", "dog", "yard"),
        ("b.mp4#t=0,86400", "", "roof"),
    ]


def test_a_parquet_table_may_come_in_parts(tmp_path):
    rows = [
        {"video": "a", "label": "x"},
        {"video": "b", "label": "y"},
        {"video": "c", "label": "y"},
    ]
    names = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    for name, row in zip(names, rows, strict=True):
        save(tmp_path / f"{name}.parquet", [row])
    splits = ["train", "train", "test"]
    table = pa.Table.from_pylist(rows).append_column("split", [splits])
    pa.parquet.write_to_dataset(table, tmp_path / "parts.parquet", partition_cols=["split"])
    for source in (tmp_path, tmp_path / "parts.parquet"):
        found = sorted(questions(read_annotations(source)))
        assert [(q.id, q.split) for q in found] == list(zip("abc", splits, strict=True))
    assert questions(read_annotations(tmp_path / f"{names[2]}.parquet"))[0].split == "test"


def test_columns_map_headings_and_the_others_are_named(read):
    rows = [{"video_id": 3, "Gif Name": "cat", "type": "pet", "start": "May", "notes": [1]}]
    source = read(rows, "t.json", video="gif_name", label="type", group="video_id", start="")
    [row] = questions(source)
    assert (row.id, row.label, row.type, row.group) == ("cat", "pet", "", "3")
    assert source.notes == ("t.json: these columns are not used: start, notes.",)
    assert list(read(rows, "t.json", video="v{video_id}.avi", start="").annotations.media) == [
        "v3.avi"
    ]


KINDS = {
    "video,question,a0,a1,answer\na,Who?,x,y,x": "choices",
    "video,question,answer,frame_count,qid,type\n1,Who?,x,9,0,CW": "open",
    "video,label,h,w\na,dog,1,2": "classification",
    "video,video2,question,answer\na,b,Which?,0": "pairs",
    "Video list\nvideo\na": "media",
}


@pytest.mark.parametrize("text", KINDS)
def test_the_columns_decide_the_task(read, text):
    assert read(text).annotations.kind == KINDS[text]


def test_a_labelled_item_goes_by_its_video_and_counts_once(read):
    source = read("video,label\na.mp4,1.0\nb.mp4,\na.mp4,1.0\nc.mp4,02\n")
    assert [(q.id, q.label) for q in questions(source)] == [
        ("a.mp4", "1"),
        ("b.mp4", ""),
        ("c.mp4", "02"),
    ]
    assert not list(source.annotations.texts())
    assert "Dog and dog" in read("video,label\na,dog\nb,Dog\nc,cat").notes[0]


def test_features_only_rows_are_kept_where_they_have_a_split(read):
    assert not questions(read("video,size\na,1\nb,2"))
    assert [(q.id, q.split) for q in questions(read("video,split\na,val"))] == [("a", "val")]


def test_each_segment_is_an_item_however_its_times_are_written(read):
    source = read(
        "video;start;end\na;;5\na;0:00;5.0 s\na;0:01:01,1;1:02:03\na;0 days 0:01:01.1;\na;0;\n"
    )
    assert {id: (m.path, m.start, m.end) for id, m in source.annotations.media.items()} == {
        "a#t=0,5": ("a", 0, 5),
        "a#t=61.1,3723": ("a", 61.1, 3723),
        "a#t=61.1": ("a", 61.1, None),
        "a": ("a", None, None),
    }
    rows = [{"video": "a", "start": timedelta(seconds=1.5), "end": timedelta(minutes=1)}]
    assert list(read(rows, "t.parquet").annotations.media) == ["a#t=1.5,60"]
    pair = "video,video2,question,answer,end,end2\na,b,Which?,0,1,2"
    assert questions(read(pair))[0].media == ("a#t=0,1", "b#t=0,2")
    assert questions(read(pair, end2=""))[0].media == ("a#t=0,1", "b#t=0,1")


REFUSED = {
    "row 2: it ends at 5 s, and starts at 5 s": ("video,start,end\na,5,5", "t.csv"),
    "row 2: its start is '-1'": ("video,start\na,-1", "t.csv"),
    "row 2: its end is '0:61'": ("video,end\na,0:61", "t.csv"),
    "Write it as 1250 or 1.250": ("video;end\na;1,250", "t.csv"),
    r"row 3: a is also in t\.csv, row 2": ("video,label\na,dog\na,cat", "t.csv"),
    "row 1: its label, .* --column labels=label": ([{"video": "a", "label": ["x", "y"]}], "t.json"),
    "row 2: its video is empty": ([{"video": "a"}, {"clip": "b"}], "t.json"),
    "row 1: its label holds half": ([{"video": "a", "label": "\ud83d"}], "t.json"),
    "row 2: its choices are 'x|y'": ("video,question,choices,answer\na,Who?,x|y,0", "t.csv"),
    "a list of rows": ('{"video": {"0": "a"}}', "t.json"),
    r"named \.jsonl": ('{"video": "a"}\n{"video": "b"}', "t.json"),
    "row 2 is not valid JSON": ('{"video": "a"}\n{"video', "t.jsonl"),
    "not a whole Parquet file": ("video\na", "t.parquet"),
    "not where they end.*duration=10": ("video,start_time\na,5", "t.csv"),
    "row 4: .*several labels.*labels=label": ("video;label\na;x\nb;y\nc;x,y", "t.csv"),
    "row 2: .*several labels": ("video,label\na,c1 0.5 2.0", "t.csv"),
    "row 3: .*a number to predict.*target=label": ("video,label\na,1\nb,2.5", "t.csv"),
    "row 2: its target is 'high'": ("video,target\na,high", "t.csv"),
    "Write it as -1250 or -1.250": ("video;target\na;-1,250", "t.csv"),
    "not a flag for each": ([{"video": "a", "labels": [0, 1, 0]}], "t.json"),
    "a quote without its partner": ('video,labels,\na,"""x",y', "t.csv"),
    "--column choices=picks": ("video,question,picks,answer\na,Who?,x|y,B", "t.csv"),
    "--column choices=among": (
        [{"video": "a", "question": "?", "among": [*"xy"], "answer": "y"}],
        "t.json",
    ),
    "--column a0=w1": ("video,question,w1,w2,answer\na,Who?,me,you,you", "t.csv"),
    "--header video,label": ("a.mp4,dog\nb.mp4,cat", "t.csv"),
    "an object with a key for each video": ('{"version": 1, "rows": [{"video": "a"}]}', "t.json"),
    "'dog' .* is spelled 'Dog'": ("video,label,split\na,dog,train\nb,Dog,val", "t.csv"),
    "as in --split 2=test": ("video,split\na,2", "t.csv"),
    "no answer column": ("video,question,label\na,Who?,x", "t.csv"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_gets_its_row_and_cause(read, message):
    with pytest.raises(UsageError, match=message):
        read(*REFUSED[message])


def test_a_mapping_that_fits_nothing_is_refused(read):
    with pytest.raises(UsageError, match=r"label=class names no heading.*video, kind"):
        read("video,kind\na,dog", label="class")
    with pytest.raises(UsageError, match=r"no column 'lable'\. Did you mean 'label'"):
        read("video,kind\na,dog", lable="kind")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1:,.-[]'", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("text"), inner),
    max_leaves=4,
)
KEYS = st.sampled_from(
    [
        "video2",
        "question",
        "choices",
        "answer",
        "label",
        "labels",
        "target",
        "fold",
        "start",
        "end",
        "duration",
        "box",
        "other",
    ]
)


@given(st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=2))
def test_any_json_is_read_or_refused_but_never_crashes(read, rows):
    try:
        source = read([{"video": "a"} | row for row in rows], "t.json")
    except UsageError as error:
        assert "t.json" in str(error)
    else:
        assert all(id in source.annotations.media for q in questions(source) for id in q.media)


@given(st.dictionaries(st.sampled_from(["a", "b"]), VALUES | st.dictionaries(KEYS, VALUES)))
def test_any_keyed_json_is_read_or_refused_but_never_crashes(read, document):
    for columns in ({}, {"segment": "value"}, {"segment": "other"}, {"values": "other"}):
        with suppress(UsageError):
            assert read(json.dumps(document), "t.json", **columns).annotations.media


@given(st.text("ab #,/{}\n", max_size=12), st.text("ab #,{}", max_size=4))
def test_any_list_is_read_or_refused_by_any_header(read, text, rest):
    for header in (f"video{rest}", f"{{video}}{rest}"):
        with suppress(UsageError):
            assert read(text, "t.txt", header).annotations.media


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("# made by hand, today\n#1.mp4,a dog\nb.mp4,cat", "video,label"),
        ("#1.mp4\ta dog\nb.mp4\tcat", ["video", "label"]),
        ('#1.mp4 "a dog" \r\nb.mp4  cat', "video, label"),
        ("# remark\n1 #1.mp4##a dog\n\n2 b.mp4##cat", "{n} {video}##{label}"),
    ],
)
def test_a_list_without_a_header_keeps_its_first_row(read, text, header):
    rows = questions(read(text, "t.txt", header))
    assert [(q.id, q.label) for q in rows] == [("#1.mp4", "a dog"), ("b.mp4", "cat")]


def test_a_name_that_starts_with_a_hash_is_no_remark(read):
    source = read("video,label\n#1.wav,\n#2,\n# checked, \n#remark\n# 3.wav\x20,")
    assert list(source.annotations.media) == ["#1.wav", "#2", "# 3.wav"]


def test_labels_targets_and_folds(read):
    rows = questions(
        read(
            "video,labels,fold\na,'x, y';z,1.0\nb,,2\nc,[],\nd,z 1.0 2.5;z,2".replace(
                "'x, y';z", '"z; x, y"'
            )
        )
    )
    assert [(q.labels, q.fold) for q in rows] == [
        (("x, y", "z"), "1"),
        (None, "2"),
        ((), ""),
        (("z",), "2"),
    ]
    assert [q.target for q in questions(read("video;target\na;-1,5\nb;\nc;0"))] == [-1.5, None, 0]
    both = "video,target,category\na,3,dog"
    assert [(q.label, q.target) for q in questions(read(both, label="category"))] == [("dog", None)]


def test_the_ways_out_of_a_refusal_work(read):
    assert questions(read("video,label\na,x\nb,x;y", one_label="label"))[1].label == "x;y"
    assert questions(read('video,label\na,"donkey, ass"\nb,"bee, wasp"'))[1].label == "bee, wasp"
    assert questions(read("video,question,tags,answer\na,Count?,x|y,1", choices=""))[0].label == "1"
    assert questions(read("video,question,by1,by2,answer\na,Who?,me,me,me"))[0].label == "me"
    rows = [{"video": "a", "question": "<A> or <B>?", "fill": '["x", "y"]', "answer": "no"}]
    with pytest.raises(UsageError, match=r"leaves <A> open.*values=fill"):
        read(rows, "t.json")
    assert questions(read(rows, "t.json", values="fill"))[0].text == "x or y?"
    assert questions(read(rows, "t.json", values=""))[0].text == "<A> or <B>?"
    assert questions(read("video,question,a0,a1\na,Who?,x,y", stated="test"))[0].split == "test"


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("video,start,length\na,0.5,61", {}),
        ("video,start,end,duration\na,0.5,61.5,long", {}),
        ("video,start,end,duration\na,0.5,9,300", {"duration": "61"}),
        ("video,start,end\na,P0DT0H0M0.5S,PT1M1.5S", {}),
        ("video,start,end\na,500,61500", {"start": "{start}ms", "end": "{end}ms"}),
        ("video,ts\na,0.5-61.5", {"segment": "ts"}),
    ],
)
def test_ways_to_state_a_segment(read, text, columns):
    assert list(read(text, **columns).annotations.media) == ["a#t=0.5,61.5"]


@pytest.mark.parametrize(
    "answers", [[0, 2, None, 1], [0, "z", None, "B"]], ids=["indices", "mixed"]
)
def test_questions_that_share_a_row_of_the_file_keep_their_own_answers(read, answers):
    choices, texts = ["x", "y", "z"], list("pqrs")
    rows = [
        {"question": text, "choices": choices, "answer": answer}
        for text, answer in zip(texts, answers, strict=True)
    ]
    spans = [[n, n + 1] for n in range(4)]
    timed = {"video": "a", "at": spans, "question": texts, "choices": choices, "answer": answers}
    for source in (read(json.dumps({"a": rows}), "t.json"), read([timed], "t.json", segment="at")):
        assert [q.answer for q in questions(source)] == [0, 2, None, 1]


def test_a_video_without_segments_does_not_change_how_the_others_are_read(read):
    document = {"a": {"at": [[0, 1], [1, 2]], "labels": ["x", "y"]}, "b": {"labels": "z"}}
    source = read(json.dumps(document | {"c": {"at": []}}), "t.json", segment="at")
    assert [q.labels for q in questions(source)] == [("x",), ("y",), ("z",), None]


def test_a_table_of_nextqa_keeps_added_folds_and_segments(read):
    text = "video,question,a0,a1,a2,a3,a4,answer,qid,type,at,fold\n7,why,a,b,c,d,e,0,1,CW,1-2,3"
    assert (read(text).annotations.kind, questions(read(text))[0].fold) == ("nextqa", "3")
    assert list(read(text, segment="at").annotations.media) == ["7#t=1,2"]


def test_an_object_keyed_by_video_has_rows_segments_or_values(read):
    document = {"a": {"at": [[0, 1], [1, 2.5]], "label": ["x", "y"], "fps": 30}}
    source = read(json.dumps(document), "t.json", segment="at")
    assert [(q.id, q.label) for q in questions(source)] == [("a#t=0,1", "x"), ("a#t=1,2.5", "y")]
    assert source.others["a#t=1,2.5"] == {"fps": 30}
    assert questions(read('{"video1": 3}', "t.json", label="value"))[0].label == "3"
    listed = read('{"a": [{"caption": "x"}, {"caption": "y"}]}', "t.json")
    assert listed.others == {"a": {"caption": ["x", "y"]}}


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        ([{"label": "B", "text": "bee"}, {"label": "A", "text": "ant"}], "A"),
        ({"B": "bee", "A": "ant"}, "(a)"),
        ({"label": ["1", "0"], "text": ["bee", "ant"]}, 0),
        (["B. bee", "A. ant"], "A"),
    ],
)
def test_choices_are_answered_by_their_own_letters(read, choices, answer):
    [question] = questions(read([ROWS[0] | {"choices": choices, "answer": answer}], "t.json"))
    assert question.choices[question.answer].endswith("ant")


def test_qids_that_repeat_between_labelled_videos_take_the_video(read):
    assert list(read("qid,video,label\n1,a,x\n1,b,y").annotations.questions) == ["a_1", "b_1"]
    assert list(read("qid,video,label\n1,a,x\n1,a,x").annotations.questions) == ["1"]


def test_every_parquet_part_keeps_its_columns(tmp_path):
    (folder := tmp_path / "t.parquet").mkdir()
    save(folder / "0.parquet", [{"video": "a", "label": None, "raw": b"\xff"}])
    save(folder / "1.parquet", [{"video": "b", "label": "y", "end": 2.0, "size": float("nan")}])
    source = read_annotations(folder)
    assert [(q.id, q.label) for q in questions(source)] == [("a", ""), ("b#t=0,2", "y")]
    assert source.others["b#t=0,2"] == {"size": None} and "not kept: raw" in source.notes[1]


def test_media_inside_a_table_are_refused_unless_they_are_files_too(tmp_path):
    table = save(tmp_path / "t.parquet", [{"video": {"bytes": b"x", "path": "a.wav"}}])
    with pytest.raises(UsageError, match="bytes inside the table"):
        read_source(table)
    touch(tmp_path, "a.wav")
    assert list(read_source(table).files) == ["a.wav"]


def test_a_missing_file_never_gets_another_s(tmp_path):
    touch(tmp_path, "aB3x.mp4", "x/1.0_2.mp4", "x/b.wav", "x/c.wav", "Cd.mp4", "cD.mp4")
    names = ["Ab3X", "Ab3X.mp4", "1.0_2", "b.wav", "x/c.wav", "c.wav", "Cd", "cD"]
    table = write_rows(tmp_path / "t.csv", [[name] for name in ["video", *names]])
    assert {id: found.video.name for id, found in read_source(table, tmp_path).files.items()} == {
        "1.0_2": "1.0_2.mp4",
        "b.wav": "b.wav",
        "x/c.wav": "c.wav",
        "Cd": "Cd.mp4",
        "cD": "cD.mp4",
    }


def test_every_table_of_a_folder_is_read_or_named(tmp_path):
    for name in ("train.csv", "dev.csv", "test.jsonl", "holdout.csv"):
        save(tmp_path / name, [{"video": name[:2], "label": "x"}])
    source = read_annotations(tmp_path)
    assert [(q.id, q.split) for q in questions(source)] == [("de", "val"), ("tr", "train")]
    assert "not read: holdout.csv, test.jsonl" in source.notes[-1]


def test_a_hugging_face_folder(tmp_path):
    for split in ("train", "test"):
        touch(tmp_path, f"data/{split}/clips/a.wav")
        row = {"file_name": "clips/a.wav", "label": split[:2], "speaker": 7}
        save(tmp_path / f"data/{split}/metadata.jsonl", [row])
    source = read_source(tmp_path)
    assert [(q.id, q.split, q.label) for q in questions(source)] == [
        ("data/test/clips/a.wav", "test", "te"),
        ("data/train/clips/a.wav", "train", "tr"),
    ]
    assert len(source.files) == 2 and source.others["data/test/clips/a.wav"] == {"speaker": 7}
    assert questions(read_source(tmp_path / "data/train/metadata.jsonl"))[0].split == "train"
    (tmp_path / "data/train").rename(tmp_path / "data/rest")
    with pytest.raises(UsageError, match=r"rest.metadata\.jsonl lies in no folder named train"):
        read_source(tmp_path)


def test_split_states_every_row_s_split_and_contradicts_no_column(read):
    assert questions(read("video\na", "val.csv", stated="train"))[0].split == "train"
    with pytest.raises(UsageError, match="contradicts the source, which puts a in val"):
        read("video,split\na,validate", stated="train")
    with pytest.raises(UsageError, match="--split takes"):
        read("video\na", stated="holdout")


def test_the_clips_of_one_ucf101_recording_stay_in_one_split(tmp_path):
    for kind, recording, clip in product(("Bell", "Drum"), range(5), range(4)):
        touch(tmp_path, path := f"{kind}/v_{kind}_g0{recording}_c0{clip}.avi")
        (tmp_path / path).write_text(path)
    sides = {(q.id[:-8], q.split) for q in questions(read_questions(tmp_path))}
    assert len(sides) == 10 and {split for _, split in sides} == {"train", "val"}


def test_a_video_may_be_a_folder_of_frames_or_a_bare_name_below_videos(tmp_path):
    touch(tmp_path, "v/clip/10.jpg", "v/0001/42.mp4", "v/empty/notes.txt")
    table = write_rows(tmp_path / "t.csv", [["video"], ["clip"], ["42"], ["empty"], ["x" * 300]])
    files = read_source(table, tmp_path / "v").files
    assert {id: found.video for id, found in files.items()} == {
        "clip": tmp_path / "v/clip",
        "42": tmp_path / "v/0001/42.mp4",
    }


FOLDERS = {
    ("dog/a.wav", "cat/x/b.mp4", "cat/b.jpg"): ("classification", [("", "cat"), ("", "dog")]),
    ("cat/a.png", "dog/b.png"): ("classification", [("", "cat"), ("", "dog")]),
    ("Train/cat/a.mp4", "dev/dog/b.mp4", "test/c.mp4"): (
        "classification",
        [("train", "cat"), ("val", "dog"), ("test", "")],
    ),
    ("train/a.mp4", "val/b.mp4"): ("media", [("train", ""), ("val", "")]),
    ("cat/a.mp4", "dog/b.mp4", "c.mp4"): ("classification", [("", "cat"), ("", "dog")]),
    ("train/cat/a.mp4", "train/dog/b.mp4", "train/c.mp4", "d.mp4"): (
        "classification",
        [("train", "cat"), ("train", "dog")],
    ),
    ("clips/a.mp4", "clips/b.mp4"): ("media", []),
    ("train/cat/a.mp4", "val/dog/b.mp4", "unsorted/c.mp4"): (
        "classification",
        [("train", "cat"), ("val", "dog")],
    ),
    ("bus/a.mp4", "train/b.mp4"): ("classification", [("", "bus"), ("", "train")]),
}


@pytest.mark.parametrize("paths", FOLDERS)
def test_folders_name_classes_and_splits(tmp_path, paths):
    touch(tmp_path, *paths)
    source = read_source(tmp_path)
    written = questions(read_annotations(tmp_path))
    assert (source.annotations.kind, [(q.split, q.label) for q in written]) == FOLDERS[paths]
    assert set(source.files) == set(paths) - {"cat/b.jpg"}


def test_class_folders_in_val_beside_train_are_not_split_again(tmp_path):
    touch(tmp_path, "val/cat/a.mp4", "val/dog/b.mp4")
    assert {q.split for q in questions(read_annotations(tmp_path / "val"))} == {""}
    touch(tmp_path, "train/cat/c.mp4", "train/dog/d.mp4")
    for split in ("train", "val"):
        assert {q.split for q in questions(read_annotations(tmp_path / split))} == {split}


def test_the_frames_of_one_folder_in_a_class_stay_in_one_split(tmp_path):
    for kind, clip, frame in product(("cat", "dog"), range(5), range(6)):
        touch(tmp_path, path := f"{kind}/{clip}/{frame}.jpg")
        (tmp_path / path).write_text(path)
    sides = {(q.id[:5], q.split) for q in questions(read_questions(tmp_path))}
    assert len(sides) == 10 and {split for _, split in sides} == {"train", "val"}


def test_a_stated_rate_makes_each_folder_of_frames_one_video(tmp_path):
    touch(tmp_path, "cat/a/1.jpg", "cat/a/2.jpg", "dog/b/1.jpg", "dog/c.mp4", "dog/c.jpg")
    (tmp_path / "frame_rate.txt").write_text("3")
    source = read_source(tmp_path)
    labels = [(q.id, q.label) for q in questions(source)]
    assert labels == [("cat/a", "cat"), ("dog/b", "dog"), ("dog/c.mp4", "dog")]
    assert "skipped: dog/c.jpg." in source.notes[0]
    assert read_source(tmp_path / "cat/a").files["a"].video == tmp_path / "cat/a"


def test_choices_as_pandas_saves_an_array_are_not_joined(read):
    choices = ["a cup", 'it\'s, "new"', "long " * 20 + "one", "007"]
    rows = [{"video": "a", "question": "What?", "choices": str(np.array(choices)), "answer": "A"}]
    assert questions(read(rows))[0].choices == tuple(choices)


def test_activitynet_qa_joins_questions_and_answers_by_id(tmp_path):
    asked = [{"video_name": "-x", "question": f"q{n}", "question_id": f"v_-x_{n}"} for n in (1, 2)]
    answers = [{"answer": f"a{n}", "type": n, "question_id": f"v_-x_{n}"} for n in (2, 1)]
    write_json(tmp_path / "dataset/val_q.json", asked)
    write_json(tmp_path / "dataset/val_a.json", answers)
    touch(tmp_path, "videos/v_-x.mkv")
    source = read_source(tmp_path)
    assert [(q.split, q.text, q.label, q.type) for q in questions(source)] == [
        ("val", "q1", "a1", "spatial"),
        ("val", "q2", "a2", "temporal"),
    ]
    assert source.files["v_-x"].video.name == "v_-x.mkv"
    write_json(tmp_path / "dataset/val_a.json", answers[:1])
    with pytest.raises(UsageError, match="v_-x_1"):
        read_source(tmp_path)


def numbered_rows(*videos, **more):
    return [
        {"answer": "man", "id": 10 + n, "question": "who waves?", "video_id": n, **more}
        for n in videos
    ]


def test_msvd_qa_finds_its_videos_under_either_name(tmp_path):
    write_json(tmp_path / "train_qa.json", numbered_rows(1, 2))
    write_json(tmp_path / "test_qa.json", numbered_rows(3))
    touch(tmp_path, "clips/-ab_5_15.avi", "clips/vid2.avi", "clips/video3.mp4")
    assert "youtube_mapping.txt" in read_source(tmp_path / "test_qa.json").notes[0]
    (tmp_path / "youtube_mapping.txt").write_text("-ab_5_15 vid1\r\ncd_0_9 vid2\r\n\r\n")
    source = read_source(tmp_path)
    assert source.annotations.kind == "msvd-qa"
    assert [(q.id, q.split, q.media, q.label, q.type) for q in questions(source)] == [
        ("11", "train", ("1",), "man", "who"),
        ("12", "train", ("2",), "man", "who"),
        ("13", "test", ("3",), "man", "who"),
    ]
    found = {id: files.video.name for id, files in source.files.items()}
    assert found == {"1": "-ab_5_15.avi", "2": "vid2.avi"}
    write_json(tmp_path / "val_qa.json", numbered_rows(1))
    with pytest.raises(UsageError, match=r"val_qa\.json, row 1: its id, '11'"):
        read_source(tmp_path)


def test_msrvtt_qa_is_told_from_msvd_qa_and_from_ones_own_table(tmp_path):
    touch(tmp_path, "vid0.avi", "video0.mp4")
    write_json(file := tmp_path / "val_qa.json", numbered_rows(0, category_id=9))
    source = read_source(file)
    assert (source.annotations.kind, source.files["0"].video.name) == ("msrvtt-qa", "video0.mp4")
    write_json(file, numbered_rows(0, video_id="vid0.avi"))
    assert read_source(file).annotations.kind == "open"
