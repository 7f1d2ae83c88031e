"""The manual's commands for benchmarks on invented rows, and what `extract` checks first."""

import json
import re
import shlex
import subprocess
import sys
import wave
from pathlib import Path

import pandas
import pytest

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.cli import main
from tests.conftest import ROOT
from tests.pipelines import toy

MANUAL = "".join(
    (ROOT / "docs/reference" / page).read_text("utf-8") for page in ("tables.md", "benchmarks.md")
)
KINETICS = "label,youtube_id,time_start,time_end,split\n"
EPIC = "narration_id,video_id,start_timestamp,stop_timestamp,verb,verb_class,all_nouns\n"
AUDIOSET = "# Segments\n# num_ytids=1, n=1\n# YTID, start_seconds, end_seconds, positive_labels\n"
CHARADES = "id,subject,script,objects,actions,length\n"
NEXT = "video_id,frame_count,width,height,question,answer,qid,type,a0,a1,a2,a3,a4\n"
MME = {
    "video_id": "001",
    "duration": "short",
    "videoID": "-fF",
    "question_id": "001-1",
    "question": "Who?",
    "options": ["A. Ann.", "B. Bob."],
    "answer": "B",
}

# For each dataset its tables, and its rows: the file, the segment, the split and the truth.
LAYOUTS = {
    "kinetics": (
        {
            "kinetics400/train.csv": f"{KINETICS}air drumming,-aB,7,17,train",
            "kinetics400/validate.csv": f"{KINETICS}yoga,-Ab,120,130,validate",
            "kinetics400/test.csv": "youtube_id,time_start,time_end,split\nc_c,0,10,test",
        },
        [
            ("k400/train/-aB_000007_000017.mp4", None, None, "train", "air drumming"),
            ("k400/val/-Ab_000120_000130.mp4", None, None, "val", "yoga"),
            ("k400/test/c_c_000000_000010.mp4", None, None, "test", ""),
        ],
    ),
    "ucf101": (
        {
            "ucfTrainTestlist/trainlist01.txt": "Hop/v_Hop_g08_c01.avi 1\r\n",
            "ucfTrainTestlist/testlist01.txt": "Hop/v_Hop_g01_c01.avi\r\n",
        },
        [
            ("UCF-101/Hop/v_Hop_g08_c01.avi", None, None, "train", "Hop"),
            ("UCF-101/Hop/v_Hop_g01_c01.avi", None, None, "test", "Hop"),
        ],
    ),
    "hmdb51": (
        {
            "testTrainMulti_7030_splits/sit_up_test_split1.txt": "#1_(a;b).avi 1 \nx.avi 0 \n",
            "testTrainMulti_7030_splits/wave_test_split1.txt": "[b].avi 2 \n",
            "testTrainMulti_7030_splits/wave_test_split2.txt": "[b].avi 1 \n",
        },
        [
            ("hmdb51/sit_up/#1_(a;b).avi", None, None, "train", "sit_up"),
            ("hmdb51/wave/[b].avi", None, None, "test", "wave"),
        ],
    ),
    "epic": (
        {
            "EPIC_100_train.csv": f"{EPIC}P01_01_0,P01_01,00:00:00.14,00:01:03.37,open,3,['door']",
            "EPIC_100_validation.csv": f"{EPIC}P01_11_0,P01_11,00:00:00.00,00:00:01.89,take,0,[]",
        },
        [
            ("EPIC-KITCHENS/P01/videos/P01_01.MP4", 0.14, 63.37, "train", "3"),
            ("EPIC-KITCHENS/P01/videos/P01_11.MP4", 0, 1.89, "val", "0"),
        ],
    ),
    "vggsound": (
        {"vggsound.csv": '--a,1,"owl, tawny hooting",test\nb_b,30,kettle boiling,train'},
        [
            ("vggsound/--a_000001.mp4", None, None, "test", "owl, tawny hooting"),
            ("vggsound/b_b_000030.mp4", None, None, "train", "kettle boiling"),
        ],
    ),
    "audioset": (
        {
            "balanced_train_segments.csv": f'{AUDIOSET}--a, 30.000, 40.000, "/m/09,/t/d8"',
            "eval_segments.csv": f'{AUDIOSET}--b, 0.000, 10.000, "/m/09"',
        },
        [
            ("audioset/--a.mp4", 30, 40, "train", ("/m/09", "/t/d8")),
            ("audioset/--b.mp4", 0, 10, "test", ("/m/09",)),
        ],
    ),
    "urban": (
        {
            "UrbanSound8K/metadata/UrbanSound8K.csv": "slice_file_name,fsID,start,end,salience,"
            "fold,classID,class\n11-3-0-1.wav,11,0.5,4.5,1,5,3,dog_bark"
        },
        [("UrbanSound8K/audio/fold5/11-3-0-1.wav", None, None, "train", "dog_bark")],
    ),
    "charades": (
        {
            "Charades_v1_train.csv": f'{CHARADES}AB1,X,"Sit, eat",a;b,c092 1.9 2.2;c001 0.0 9.6,9',
            "Charades_v1_test.csv": f"{CHARADES}CD2,Y,Sit,a,c092 1.00 2.00;c092 3.00 4.00,5",
        },
        [
            ("Charades_v1_480/AB1.mp4", None, None, "train", ("c001", "c092")),
            ("Charades_v1_480/CD2.mp4", None, None, "test", ("c092",)),
        ],
    ),
    "video-mme": (
        {"videomme/test-00000-of-00001.parquet": [MME]},
        [("data/-fF.mp4", None, None, "test", "B. Bob.")],
    ),
    "next-gqa": (
        {
            "NExT-GQA/datasets/nextgqa/val.csv": f"{NEXT}41,9,640,480,why,eat,1,CW,a,b,eat,c,d",
            "NExT-GQA/datasets/nextgqa/test.csv": f"{NEXT}42,9,640,480,how,fast,1,CH,fast,a,b,c,d",
            "NExT-GQA/datasets/nextgqa/map_vid_vidorID.json": '{"41": "0/41", "42": "1/42"}',
        },
        [
            ("NExTVideo/0/41.mp4", None, None, "val", "eat"),
            ("NExTVideo/1/42.mp4", None, None, "test", "fast"),
        ],
    ),
}


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"recipe": toy.write_recipe(tmp_path), "stages": ["bytes"], "name": "d"}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        pandas.DataFrame(content).to_parquet(name)
    else:
        Path(name).write_text(content)


def sound(name, seconds):
    with wave.open(name, "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(name.encode()[:1] * 8000 * seconds)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_manual_s_command_reads_the_published_layout(options, monkeypatch, name):
    tables, expected = LAYOUTS[name]
    for path, content in [*tables.items(), *((row[0], row[0]) for row in expected)]:
        write(path, content)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    blocks = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    [block] = [text for text in blocks if re.search(rf"--name {name}\s", text)]
    for line in block.replace("\\\n", " ").splitlines():
        if not line.startswith("reelcache "):
            subprocess.run(["sh", "-c", line], check=True)
            continue
        cheap = ["--recipe", str(options["recipe"]), "--stages", "bytes"]
        monkeypatch.setattr(sys, "argv", [*shlex.split(line), *cheap])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert not stopped.value.code, line

    data = reelcache.open("store").dataset(name)
    for q, (file, *rest) in zip(data.annotations.questions.values(), expected, strict=True):
        item = data.annotations.media[q.media[0]]
        truth = q.choices[q.answer] if q.choices else q.labels or q.label
        assert [item.start, item.end, q.split, truth] == rest
        assert (data["bytes"][item.id] == toy.true_features(file.encode())).all()


def test_a_first_extraction_and_every_dry_run_show_the_reading(options, capsys):
    write("t.csv", "clip,kind,split\na.ogg,dog,train\nb.ogg,rain,train\nc.ogg,dog,val")
    for name in "abc":
        write(f"{name}.ogg", name)
    [shown] = re.findall(r"```\n(Task: .*?)```", MANUAL, re.DOTALL)
    columns = {"video": "clip", "label": "kind"}
    for dry_run, is_shown in [(False, True), (False, False), (True, True)]:
        reelcache.extract_features("t.csv", "store", columns=columns, dry_run=dry_run, **options)
        assert capsys.readouterr().err.startswith(shown) == is_shown


def test_clips_that_are_cut_already_are_not_cut_again(options):
    for name in "abc":
        sound(f"{name}.wav", 4)
    write("t.csv", "video,start,end\na,0,4\nb,0.5,4.5\nc,1.5,5.5")
    with pytest.raises(UsageError, match=r"b\.wav lasts 4\.00 s.*--column start= --column end="):
        reelcache.extract_features("t.csv", "store", **options)
    assert not Path("store").exists()
    write("t.csv", "video,start,end\na,0.1,4\nb,0.5,4.5\nc,1,4.5")  # annotators' ends overrun
    assert not reelcache.extract_features("t.csv", "store", **options)["failures"]


def test_durations_that_pandas_writes_as_milliseconds_are_refused(options):
    sound("a.wav", 2)
    times = {"start": pandas.Timedelta("500ms"), "end": pandas.Timedelta("1200ms")}
    pandas.DataFrame([{"video": "a", **times}]).to_json(
        "iso.json", orient="records", date_format="iso"
    )
    write("t.json", json.dumps([{"video": "a", "start": 500, "end": 1200}]))
    with pytest.raises(UsageError, match="milliseconds") as refusal:
        reelcache.extract_features("t.json", "store", **options)
    columns = dict(re.findall(r"--column '(\w+)=(.*?)'", str(refusal.value)))
    reelcache.extract_features("t.json", "store", columns=columns, **options)
    reelcache.extract_features("iso.json", "other", **options)
    for store in ("store", "other"):
        assert reelcache.open(store).dataset("d").ids == ["a#t=0.5,1.2"]


@pytest.mark.parametrize("names", [("a_train", "a_val_v2"), ("a_val_v2", "a_train"), ("x", "val")])
def test_no_val_is_made_beside_a_stated_one(options, names):
    for name in names:
        ids = [f"{name}{n}" for n in range(10)]
        toy.write_files(Path(), ids)
        write(f"{name}.csv", "video,label\n" + "".join(f"{id},dog\n" for id in ids))
        reelcache.extract_features(f"{name}.csv", "store", add=True, **options)
    rows = reelcache.open("store").dataset("d").annotations.questions.values()
    assert [q.split for q in rows] == ["val" if "val" in q.id else "train" for q in rows]
    write("more.csv", "video,label\nx0,Dog")
    with pytest.raises(UsageError, match="spelled 'Dog'"):
        reelcache.extract_features("more.csv", "store", add=True, **options)


def test_the_other_columns_are_kept_through_edits_copies_and_merges(options):
    toy.write_files(Path(), "ab")
    write("t.csv", "video,label,split,age\na,dog,train,3\nb,cat,val,5")
    reelcache.extract_features("t.csv", "store", **options)
    reelcache.copy("store", "val", splits=["val"])
    assert reelcache.open("val").dataset("d").columns == {"b": {"age": "5"}}
    reelcache.copy("store", "other")
    write("t.csv", "video,label,split,age\na,dog,train,4\nb,cat,val,5")
    assert (
        reelcache.extract_features("t.csv", "store", **options)["stages"]["bytes"]["computed"] == 0
    )
    reelcache.extract_features(None, "other", **options | {"stages": ["other"]})
    reelcache.copy("store", "other")
    data = reelcache.open("other").dataset("d")
    assert len(data) == 2 and "2 rows (1 train, 1 val)" in repr(data)
    row = {"video": "a", "label": "dog", "split": "train", "age": "4"}
    assert data.to_pandas().loc["a"].to_dict() == row
