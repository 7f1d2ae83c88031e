"""The six rules for datasets, held against a plain model through random work on two stores.

The model keeps every version with its ancestors, and merges by the letter of the sixth rule.
"""

import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import yaml

import reelcache
from reelcache.extract import registry
from reelcache.features.common.errors import UsageError
from tests.pipelines import toy

STAGES = {"bytes": "Bytes", "letters": "Letters"}


@dataclass
class Project:
    """A table beside its videos. Both projects number their videos and questions alike."""

    folder: Path
    rows: dict = field(default_factory=dict)  # qid -> video, text, answer

    @property
    def path(self):
        return self.folder / "questions.csv"

    def save(self):
        lines = [f"{q},{v},{t},yes,no,{a},train\n" for q, (v, t, a) in self.rows.items()]
        self.path.write_text("qid,video,question,a0,a1,answer,split\n" + "".join(lines))

    def said(self):
        """Each row, with its video's bytes."""
        files = {path.name: path.read_bytes() for path in self.folder.glob("*.mp4")}
        return frozenset((q, v, t, a, files.get(v)) for q, (v, t, a) in self.rows.items())


@dataclass
class Site:
    store: Path
    versions: frozenset = frozenset()  # their numbers
    stages: frozenset = frozenset()
    rows: frozenset = frozenset()  # the videos' bytes with a scale, and the texts


def rows_of(state, stages):
    rows = [row for name in "ab" for row in state.get(name, ())]
    videos = {(row[4], state["scale"]) for row in rows if row[4] and "bytes" in stages}
    return videos | {f"{row[2]} {c}" for row in rows for c in ("yes", "no") if "letters" in stages}


def three_way(ours, theirs, base, force):
    """Also returns whether there was a conflict, which ours wins by `force`, and otherwise none."""
    merged, has_conflict = {}, False
    for key in {*ours, *theirs}:
        one, other, old = ours.get(key), theirs.get(key), base.get(key)
        merged[key] = other if one == old else one
        if old != one != other != old:
            merged[key], has_conflict = one if force else object(), True
    return {key: value for key, value in merged.items() if value}, has_conflict


class World:
    """A state has the rows of the sources "a" and "b", and the "scale" of the stage `bytes`.

    The first is named by its path, and the second by `--source`.
    """

    def __init__(self, folder, seed):
        self.folder, self.chance, self.fresh = folder, random.Random(seed), count(2)
        specs = {stage: {"extractor": f"{toy.__file__}:{name}"} for stage, name in STAGES.items()}
        self.recipe = folder / "recipe.yaml"
        self.recipe.write_text(yaml.safe_dump({"stages": specs}))
        self.projects = {name: Project(folder / name) for name in "ab"}
        for project in self.projects.values():
            project.folder.mkdir()
            for _ in range(3):
                self.add_row(project)
        self.projects["b"].rows[0] = ("0.mp4", "lost", 0)
        (self.projects["b"].folder / "0.mp4").unlink()  # it must never get a's file of that name
        for project in self.projects.values():
            project.save()
        self.sites = [Site(folder / name) for name in ("here", "there")]
        self.history, self.pins, self.backups = [], [], []  # of a version: state and ancestors
        self.seen = Counter()
        self.run(self.projects["a"].path, self.sites[0], stages=["bytes"], recipe=self.recipe)
        self.commit(self.sites[0], {"a": self.projects["a"].said(), "scale": 1}, ["bytes"], "a")
        self.copy(*self.sites, "copy")

    def add_row(self, project):
        qid = max(project.rows, default=-1) + 1
        video = f"{next(n for n in count(qid) if not (project.folder / f'{n}.mp4').exists())}.mp4"
        (project.folder / video).write_text(f"video {next(self.fresh)}")
        project.rows[qid] = (video, f"why {next(self.fresh)}", 0)

    def edit(self, project):
        qid = self.chance.choice([qid for qid in project.rows if qid])
        video, text, answer = project.rows[qid]
        match self.chance.choice(["add", "delete", "reword", "answer", "recut", "move", "rename"]):
            case "add":
                self.add_row(project)
            case "delete" if len(project.rows) > 2:
                del project.rows[qid]
            case "reword":
                project.rows[qid] = (video, f"how {next(self.fresh)}", answer)
            case "answer":
                project.rows[qid] = (video, text, 1 - answer)
            case "recut":
                (project.folder / video).write_text(f"recut {next(self.fresh)}")
            case "move":
                move = self.chance.choice([shutil.move, shutil.copytree])
                project.folder = Path(move(project.folder, self.folder / f"at-{next(self.fresh)}"))
            case "rename":
                moved = (project.folder / video).rename(project.folder / f"v{next(self.fresh)}.mp4")
                project.rows[qid] = (moved.name, text, answer)
        project.save()

    def heads(self, versions):
        return sorted(versions.difference(*(self.history[n][1] for n in versions)))

    def merged(self, state, past, heads, force=False):
        has_conflict = False
        for head in heads:
            theirs, their_past = self.history[head][0], self.history[head][1] | {head}
            state, conflict = three_way(state, theirs, self.state(past & their_past)[0], force)
            past, has_conflict = past | their_past, has_conflict or conflict
        return state, has_conflict

    def state(self, versions):
        first, *others = self.heads(versions)
        return self.merged(self.history[first][0], self.history[first][1] | {first}, others)

    def commit(self, site, state, stages=(), extracted=""):
        self.history.append((state, site.versions))
        site.versions |= {len(self.history) - 1}
        site.stages |= set(stages)
        site.rows |= rows_of({key: state[key] for key in (*extracted, "scale")}, stages)

    def run(self, source, site, name="d", **options):
        result = reelcache.extract_features(source, site.store, name=name, gpus="none", **options)
        return sum(counts["computed"] for counts in result["stages"].values())

    def refused(self, words, action, *arguments, **options):
        self.seen[words] += 1
        with pytest.raises(UsageError, match=words):
            action(*arguments, **options)

    def extract(self, name, site):
        project, (state, _) = self.projects[name], self.state(site.versions)
        for _ in range(self.chance.randrange(3)):
            self.edit(project)
        said, options = project.said(), {"stages": self.chance.choice([["bytes"], [*STAGES]])}
        recorded = reelcache.open(site.store).dataset("d").catalog.version.sources[0].name
        if name == "b":
            options["source_name"] = "b"
            if "b" not in state:
                self.refused("--add", self.run, project.path, site, **options)
                options["add"] = True
        elif recorded != str(project.path) and not {r[2:] for r in state["a"]} <= {
            r[2:] for r in said
        }:
            self.refused("--source", self.run, project.path, site, **options)
            options["source_name"] = recorded
        scale = next(self.fresh) if self.chance.random() < 0.1 else state["scale"]
        options |= {"settings": {"scale": scale}, "replace": scale != state["scale"]}
        if name == "a" and self.chance.random() < 0.2:
            options |= {"replace": True, "prune": True}
            state = {}
        state = state | {name: said, "scale": scale}

        # A video that is away keeps its rows.
        known = said & self.state(site.versions)[0].get(name, set())
        away = sorted(row[1] for row in known if (row[4], scale) in site.rows)
        away = away[: self.chance.randrange(2)]
        for video in away:
            (project.folder / video).rename(self.folder / video)
        shards = self.chance.choice([[None], [None], [None], ["0/2", "1/2"]])
        computed = sum(self.run(project.path, site, shard=shard, **options) for shard in shards)
        for video in away:
            (self.folder / video).rename(project.folder / video)
        before = site.rows
        self.commit(site, state, options["stages"], name)
        assert computed == len(site.rows - before)

    def copy(self, origin, site, how):
        stages = {"bytes"} if how == "stages" else origin.stages
        chosen = {"stages": {"stages": ["bytes"]}, "splits": {"splits": ["train"]}}.get(how, {})
        theirs = self.state(origin.versions)[0]
        forced, has_conflict = self.merged(theirs, origin.versions, self.heads(site.versions), True)
        if not chosen:
            has_conflict = self.state(site.versions | origin.versions)[1]
        if how == "cp -r":
            shutil.copytree(origin.store, site.store, dirs_exist_ok=True)
            if has_conflict:
                self.refused("disagree", reelcache.open(site.store).dataset, "d")
        elif has_conflict:
            self.refused("Nothing was copied", reelcache.copy, origin.store, site.store, **chosen)
            if self.chance.random() < 0.3:
                return
        if has_conflict or how != "cp -r":
            result = reelcache.copy(origin.store, site.store, replace=has_conflict, **chosen)
            assert not result["failures"]
            if not result["datasets"]:  # it has no row to give
                return
        site.rows |= origin.rows & rows_of(theirs, stages) if chosen else origin.rows
        site.versions, site.stages = site.versions | origin.versions, site.stages | stages
        if has_conflict or chosen:
            self.commit(site, forced)

    def check(self, store, state, stages, rows, pin=None):
        data = reelcache.open(store).dataset("d", pin)
        truth = {row[2]: row[3:] for name in "ab" for row in state.get(name, ())}
        questions = data.annotations.questions.values()
        assert Counter(question.text for question in questions) == Counter(truth.keys())
        assert set(data.stages) == stages
        for question in questions:
            (answer, content), [id] = truth[question.text], question.media
            assert question.answer == answer
            assert (id in data["bytes"]) == ((content, state["scale"]) in rows)
            if id in data["bytes"]:
                assert (data["bytes"][id] == toy.true_features(content, state["scale"])).all()
            for text in question.texts if "letters" in stages else ():
                assert (text.id in data["letters"]) == (text.joined in rows)
                if text.joined in rows:
                    assert data["letters"][text.id].tobytes().decode() == text.joined
        return data

    def step(self):
        site, other = self.chance.sample(self.sites, 2)
        how = self.chance.choice(["copy", "cp -r", "stages", "splits"])
        match self.chance.choice([*"aabb", "copy", "copy", "copy", "back up", "restore", "gc"]):
            case "a" | "b" as name:
                self.extract(name, site)
            case "copy":
                self.copy(other, site, how)
            case "back up":
                store = shutil.copytree(site.store, self.folder / f"backup-{next(self.fresh)}")
                self.backups.append(Site(store, site.versions, site.stages, site.rows))
            case "restore" if self.backups:
                self.copy(self.chance.choice(self.backups), site, how)
            case "gc":  # of a dataset that shares its rows
                shutil.copytree(site.store / "datasets/d", site.store / "datasets/twin")
                reelcache.gc(site.store, datasets=["twin"], yes=True)
        expected = (self.state(site.versions)[0], site.stages, site.rows)
        self.pins.append((site.store, *expected, self.check(site.store, *expected).pin()))


def play(folder, seed, steps):
    world = World(folder, seed)
    for _ in range(steps):
        world.step()
    for site in world.sites:
        assert (found := reelcache.verify(site.store))["ok"], found
        reelcache.copy(site.store, f"{site.store}-copy", datasets=["d"])
    for store, *expected in world.pins[::3]:
        world.check(f"{store}-copy", *expected)
    return world.seen


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(40, 300))]
)
def test_a_dataset_changes_only_as_it_is_told(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("gc.collect", lambda: 0)  # these two would take most of the time
    monkeypatch.setattr(registry, "load_own_code", cache(registry.load_own_code))
    play(tmp_path, seed, 14)
