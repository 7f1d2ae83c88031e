from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelcache.features.common import progress
from reelcache.features.common.errors import UsageError
from reelcache.features.common.folders import user_path
from reelcache.features.common.progress import printable
from reelcache.features.common.settings import Settings, parse_assignments, read_yaml


class Example(Settings):
    lr: float = 1.0
    name: str | None = ""
    sizes: tuple[int, ...] = ()


def test_assignments_take_the_type_of_their_setting():
    values = parse_assignments(["lr=1e-3", "name = no=007", "sizes=[1, 2]"])
    assert Example.parse(values, "model") == Example(lr=0.001, name="no=007", sizes=(1, 2))
    assert parse_assignments(["name=null"]) == {"name": None}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("lr", "key=value"),
        ("lr=nan", "finite"),
        ("size=1", "Did you mean 'sizes'"),
        ("a=[", "YAML"),
    ],
)
def test_mistakes_are_named(assignment, message):
    with pytest.raises(UsageError, match=message):
        Example.parse(parse_assignments([assignment]), "model")


def test_a_repeated_yaml_key_is_refused(tmp_path):
    (tmp_path / "file.yaml").write_text("a:\n  size: 1\n  size: 2\n")
    with pytest.raises(UsageError, match="line 3 repeats the key 'size'"):
        read_yaml(tmp_path / "file.yaml")


@given(st.text(st.characters() | st.sampled_from("\x1b\r\x9b\udce9")))
def test_users_text_cannot_steer_a_terminal(text):
    assert not set(printable(text).encode().decode()) & set("\x1b\r\x9b\x07")


def test_yaml_values_that_only_look_like_dates_or_numbers_stay_as_typed(tmp_path):
    typed = ["2027-02-30", "2024-01-31", "2024_01", "010", "1:30"]
    (tmp_path / "file.yaml").write_text(f"a: [{', '.join(typed)}]\nb: [0, -12, .5, 1.0e-3]")
    assert read_yaml(tmp_path / "file.yaml") == {"a": typed, "b": [0, -12, 0.5, 0.001]}
    with pytest.raises(UsageError, match="not valid YAML"):
        parse_assignments(["a=[!!int x]"])


def test_an_unknown_users_home_is_named():
    assert user_path("~/a") == Path.home() / "a"
    with pytest.raises(UsageError, match="unknown user"):
        user_path("~no-such-user/a")


def test_a_log_gets_a_finished_bar_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_EVERY_SECONDS", -1)
    with progress.progress("Work", 2, "files") as advance:
        advance(1)
        advance(1)
    logged = capsys.readouterr().err
    assert (logged.count("1/2"), logged.count("2/2")) == (1, 1)
