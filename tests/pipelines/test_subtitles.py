"""`import` of SubRip and WebVTT files, and what reads their words."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reelcache
from benchmarks.support.speech import stored_lines
from reelcache.features.common.errors import UsageError
from reelcache.features.exchange.subtitles import read_lines
from tests.extract.seeded import RATE, pictures, write_media

SRT = """1
00:00:01,000 --> 00:00:02,500
{\\an8}<i>Zoë</i> &amp; <font color="red">Tom</font>,<br>R&D

2
00:00:03,000 --> 00:00:04,000

3
00:00:06,000 --> 00:00:09,000
<script>1 < 2</script> in
1984
"""
VTT = """WEBVTT - a title

STYLE
::cue { color: red }

first
00:01.000 --> 00:02.500 align:start
<v Ann>Zo<00:00:01.200>ë<00:00:01.500><c.loud> &amp; Tom,</c>
R&amp;D

NOTE not said

00:06.000 --> 00:09.000
&lt;script&gt;1 &lt; 2&lt;/script&gt; in 1984
"""
LINES = [("Zoë & Tom, R&D", 1, 2.5), ("<script>1 < 2</script> in 1984", 6, 9)]


def cue(text, start=1):
    return f"1\n00:00:{start:02},000 --> 00:00:{start + 1:02},000\n{text}\n\n"


@pytest.fixture(autouse=True)
def videos(tmp_path, monkeypatch):
    """The film's sound lasts 8 s, and outlasts its picture."""
    monkeypatch.chdir(tmp_path)
    Path("v/b").mkdir(parents=True)
    write_media("v/film.mkv", pictures(0, 3), np.zeros(8 * RATE, np.int16))
    write_media("v/b/mute.mkv", pictures(1, 30))


def imported(files, source="v", named=(), **options):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    result = reelcache.import_features(source, named, "store", "d", **options)
    data = reelcache.open("store").dataset("d")
    said = {id: [line.text for line in stored_lines(data, id)] for id in data["transcript"].ids}
    return said, result


@pytest.mark.parametrize(("name", "text"), [("a.srt", SRT), ("a.vtt", VTT)], ids=["srt", "vtt"])
def test_a_file_gives_its_words_however_it_was_saved_or_says_why_not(name, text):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]:
        Path(name).write_text(text.rstrip(), encoding, newline=newline)
        assert read_lines(Path(name)) == LINES
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        Path(name).write_text(text, encoding)
        with pytest.raises(UsageError, match="not UTF-8"):
            read_lines(Path(name))


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.srt", SRT.replace("06,000 -->", "06,000 ->"), "line 9"),
        ("a.srt", SRT.replace("00:09", "00:05"), "line 9"),
        ("a.srt", SRT[: SRT.index(":09")], "line 9"),
        ("a.vtt", VTT.replace("NOTE not", "not"), "line 13"),
        ("a.srt", "<html>404</html>", "has no subtitles"),
        ("a.vtt", "", "has no subtitles"),
    ],
    ids=["arrow", "backwards", "cut off", "stray text", "web page", "empty"],
)
def test_no_line_is_passed_over(name, text, problem):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=problem):
        read_lines(Path(name))


def test_scrolling_subtitles_give_each_line_once_but_a_repeated_word_stays():
    cues = [
        ("01.000", "02.990", " \nso<00:00:01.500><c> today</c>"),
        ("02.990", "03.000", "so today\n "),
        ("03.000", "04.990", "so today\nwe<00:00:03.500><c> say</c><00:00:04.000><c> no</c>"),
        ("04.990", "05.000", "we say no\n "),
        ("05.000", "06.000", "No."),
        ("06.000", "07.000", "No."),
    ]
    Path("a.vtt").write_text(
        "WEBVTT\n" + "".join("\n00:{} --> 00:{}\n{}\n".format(*c) for c in cues)
    )
    expected = [("so today", 1, 2.99), ("we say no", 3, 4.99), ("No.", 5, 6), ("No.", 6, 7)]
    assert read_lines(Path("a.vtt")) == expected


def test_any_words_come_back():
    words = st.text(st.characters(categories=["L", "N"]) | st.sampled_from("!?,'-"), min_size=1)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.lists(words, min_size=1, max_size=3), min_size=1, max_size=4))
    def check(cues):
        Path("a.srt").write_text("".join(cue("\n".join(c), 2 * n) for n, c in enumerate(cues)))
        expected = [(" ".join(rows), 2 * n, 2 * n + 1) for n, rows in enumerate(cues)]
        assert read_lines(Path("a.srt")) == expected

    check()


def test_subtitles_beside_the_videos_are_found_searched_and_shown_as_text():
    said, result = imported({"v/film.en.srt": SRT, "v/film.vtt": VTT, "v/mute.srt": cue("stray")})
    assert said == {"film.mkv": [line[0] for line in LINES]}
    assert result["stages"]["transcript"].items() >= {"imported": 1, "absent": 1}.items()
    assert result["notes"] == ["Subtitles of no video of the source are left out: mute.srt."]
    [match] = reelcache.search("store", "d", said="IN 1984", moments=True)["matches"]
    assert (match["id"], match["start"], match["end"]) == ("film.mkv", 6, 9)
    reelcache.show("store", "d", "page.html")
    assert "&lt;script&gt;1 &lt; 2" in Path("page.html").read_text()


def test_a_segment_gets_the_lines_that_overlap_it():
    files = {"v/film.srt": SRT, "v/t.csv": "video,start,end\nfilm,0,2\nfilm,3,5\nfilm,5,8\n"}
    assert list(imported(files, "v/t.csv")[0].values()) == [[LINES[0][0]], [], [LINES[1][0]]]


def test_several_languages_need_a_choice():
    files = {f"v/film.{tag}.srt": cue(tag) for tag in ("en", "en.forced", "pt-BR")}
    with pytest.raises(UsageError, match="--language"):
        imported(files | {"v/b/mute.srt": cue("untagged")})
    assert not Path("store").exists()
    for language, text in [("en", "en"), ("pt", "pt-BR")]:
        assert imported({}, language=language)[0] == {
            "b/mute.mkv": ["untagged"],
            "film.mkv": [text],
        }


def test_the_words_are_exported_as_a_table_that_import_reads():
    imported({"v/film.srt": SRT + "\n" + cue("=1+1", 7)})
    result = reelcache.export_features("store", "d", "csv", "out")
    assert "b/mute.mkv" in result["notes"][0]
    rows = Path("out/transcript.csv").read_text("utf-8-sig").splitlines()
    assert rows[:2] == ["video,caption,start,end", 'film.mkv,"Zoë & Tom, R&D",1.0,2.5']
    assert rows[3:] == ["film.mkv,'=1+1,7.0,8.0"]
    reelcache.import_features("v", "out/transcript.csv", "store", "again")
    found = reelcache.search("store", "again", said="Zoë", moments=True)["matches"]
    assert [(match["text"], match["start"], match["end"]) for match in found] == LINES[:1]


def test_subtitles_in_the_videos_place_are_not_read_as_a_table():
    with pytest.raises(UsageError, match="Name the videos first"):
        imported({"v/film.srt": cue("first")}, "v/film.srt")


def test_a_folder_of_subtitles_adds_to_those_that_are_there():
    imported({"v/film.srt": cue("first")})
    files = {"subs/b/mute.srt": cue("second"), "subs/other/film.srt": cue("not this film's")}
    said, result = imported(files, named="subs")
    assert said == {"b/mute.mkv": ["second"], "film.mkv": ["first"]}
    assert result["stages"]["transcript"].items() >= {"cached": 1, "missing": 0}.items()


def test_a_video_keeps_its_subtitles_where_another_source_has_its_name():
    imported({"v/b/mute.srt": cue("of the first source")})
    Path("w").mkdir()
    for seed, name in enumerate(["film", "new"], 2):
        write_media(f"w/{name}.mkv", pictures(seed, 30))
    imported({"w/film.srt": cue("first")}, "w", add=True)
    said, _ = imported({"new.srt": cue("second")}, "w", named="new.srt")
    assert sorted(said.values()) == [["first"], ["of the first source"], ["second"]]


def test_an_exported_table_comes_back_without_its_guards_for_spreadsheets():
    Path("v/film.mkv").rename("v/-film.mkv")
    imported({"v/-film.srt": cue("- Hello"), "v/b/mute.srt": cue("'Tis so")})
    reelcache.export_features("store", "d", "csv", "out")
    reelcache.import_features("v", "out/transcript.csv", "store", "again")
    texts = reelcache.open("store").dataset("again")["captions.utf8"]
    found = {id: bytes(texts[id]) for id in texts.ids}
    assert found == {"-film.mkv": b"- Hello", "b/mute.mkv": b"'Tis so"}


def test_subtitles_past_the_end_fail_their_video_alone_and_cost_it_nothing():
    imported({"v/b/mute.srt": cue("right")})
    said, result = imported({"v/b/mute.srt": cue("a") + cue("b", 30), "v/film.srt": cue("late", 7)})
    assert said == {"b/mute.mkv": ["right"], "film.mkv": ["late"]}
    [failure] = result["failures"]
    assert "a line at 30.0 s, but its video ends at 3.0 s" in failure["reason"]
