"""The four rules of a dataset, held against a plain model through random work on two stores.

1. A question is only served features of the bytes that its own row named.
2. After `extract FILE`, that source's questions are exactly the file's, and no other's change.
3. An older version never overrides a newer one.
4. A row is found by fingerprint and key, whatever its stage is called.
"""

import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import pytest
import yaml

import reelcache
from reelcache.features.common.errors import UsageError
from tests.pipelines import toy

STAGES = ("bytes", "twin", "letters")  # the twin is the first stage under another name


@dataclass
class Project:
    """A table beside its videos. Every project numbers its videos and questions alike."""

    folder: object
    rows: dict = field(default_factory=dict)  # qid -> video, text, answer

    @property
    def path(self):
        return self.folder / "questions.csv"

    def save(self):
        lines = [f"{q},{v},{t},yes,no,{a},train\n" for q, (v, t, a) in self.rows.items()]
        self.path.write_text("qid,video,question,a0,a1,answer,split\n" + "".join(lines))


@dataclass
class Site:
    """What one store must hold."""

    store: object
    said: dict = field(default_factory=dict)  # project -> text -> answer, bytes
    edit: int = -1  # the higher, the newer
    stages: set = field(default_factory=set)
    rows: set = field(default_factory=set)  # the contents and texts that have been computed


class World:
    def __init__(self, folder, seed):
        self.folder, self.chance, self.fresh = folder, random.Random(seed), count()
        classes = dict(zip(STAGES, ("Bytes", "Bytes", "Letters"), strict=True))
        specs = {stage: {"extractor": f"{toy.__file__}:{name}"} for stage, name in classes.items()}
        self.recipe = folder / "recipe.yaml"
        self.recipe.write_text(yaml.safe_dump({"stages": specs}))
        self.projects = [Project(folder / name) for name in "ab"]
        for project in self.projects:
            project.folder.mkdir()
            for _ in range(4):
                self.add_row(project)
            project.save()
        self.sites = [Site(folder / name) for name in ("here", "there")]
        self.pins = []

    def add_row(self, project):
        qid = max(project.rows, default=0) + 1
        video = f"{next(n for n in count() if not (project.folder / f'{n}.mp4').exists())}.mp4"
        (project.folder / video).write_text(f"video {next(self.fresh)}")
        project.rows[qid] = (video, f"why {next(self.fresh)}", 0)

    def edit(self, project):
        qid = self.chance.choice(list(project.rows))
        video, text, answer = project.rows[qid]
        match self.chance.choice(["add", "delete", "reword", "answer", "recut", "move", "rename"]):
            case "add":
                self.add_row(project)
            case "delete" if len(project.rows) > 3:
                del project.rows[qid]
            case "reword":
                project.rows[qid] = (video, f"how {next(self.fresh)}", answer)
            case "answer":
                project.rows[qid] = (video, text, 1 - answer)
            case "recut":
                (project.folder / video).write_text(f"recut {next(self.fresh)}")
            case "move":
                project.folder = project.folder.rename(self.folder / f"moved-{next(self.fresh)}")
            case "rename":
                moved = (project.folder / video).rename(project.folder / f"v{next(self.fresh)}.mp4")
                project.rows[qid] = (moved.name, text, answer)
        project.save()

    def run(self, project, site, **options):
        options |= {"recipe": self.recipe, "name": "d", "gpus": "none"}
        result = reelcache.extract_features(project.path, site.store, **options)
        assert not result["failures"]
        return sum(counts["computed"] for counts in result["stages"].values())

    def extract(self, number, site):
        """Edits reach the stores in order: the site first takes in what the other one knows."""
        project, stages = (
            self.projects[number],
            self.chance.sample(STAGES, self.chance.randint(1, 3)),
        )
        self.copy(self.other(site), site, whole=True)
        if self.chance.random() < 0.7:
            self.edit(project)
        options = {"stages": stages, "prune": self.chance.random() < 0.2}
        if site.said and number not in site.said:
            with pytest.raises(UsageError, match=r"--add.*--replace"):
                self.run(project, site, **options)
            self.check(site)
            way_out = self.chance.choice(["add", "add", "replace"])
            options[way_out] = True
            site.said = site.said if way_out == "add" else {}
        shards = self.chance.choice([[None], [None], ["0/2", "1/2"]])
        computed = sum(self.run(project, site, shard=shard, **options) for shard in shards)

        said = {t: (a, (project.folder / v).read_bytes()) for v, t, a in project.rows.values()}
        needed = {f"{text} {choice}" for text in said for choice in ("yes", "no")}
        needed = needed if "letters" in stages else set()
        needed |= {content for _, content in said.values() if stages != ["letters"]}
        assert computed == len(needed - site.rows)
        site.said, site.edit = site.said | {number: said}, next(self.fresh)
        site.stages, site.rows = site.stages | set(stages), site.rows | needed

    def copy(self, origin, site, whole=False):
        if not origin.said:
            return
        stages = origin.stages
        match self.chance.choice(["copy", "cp -r"] + ["stages", "splits"] * (not whole)):
            case "copy":
                assert not reelcache.copy(origin.store, site.store)["failures"]
                site.rows |= origin.rows
            case "cp -r":
                shutil.copytree(origin.store, site.store, dirs_exist_ok=True)
                site.rows |= origin.rows
            case how:
                stages = {self.chance.choice(sorted(stages))} if how == "stages" else stages
                chosen = {"stages": sorted(stages)} if how == "stages" else {"splits": ["train"]}
                if not reelcache.copy(origin.store, site.store, **chosen)["datasets"]:
                    return
                site.rows |= origin.rows & self.named(origin, stages)
        if origin.edit > site.edit:
            site.said, site.edit = origin.said, origin.edit
        site.stages |= stages

    def named(self, site, stages):
        rows = [row for said in site.said.values() for row in said.items()]
        texts = {f"{text} {c}" for text, _ in rows for c in ("yes", "no") if "letters" in stages}
        return texts | {content for _, (_, content) in rows if stages != {"letters"}}

    def other(self, site):
        return self.sites[site is self.sites[0]]

    def check(self, site, pin=None, expected=None):
        said, stages, rows = expected or (site.said, site.stages, site.rows)
        data = reelcache.open(site.store).dataset("d", pin)
        truth = {text: row for rows_of_one in said.values() for text, row in rows_of_one.items()}
        questions = data.annotations.questions.values()
        assert Counter(question.text for question in questions) == Counter(truth.keys())
        assert set(data.stages) == stages
        for question in questions:
            answer, content = truth[question.text]
            assert question.answer == answer
            for stage in stages - {"letters"}:
                assert (question.media[0] in data[stage]) == (content in rows)
                if content in rows:
                    assert (data[stage][question.media[0]] == toy.true_features(content)).all()
            for text in question.texts if "letters" in stages else ():
                assert (text.id in data["letters"]) == (text.joined in rows)
                if text.joined in rows:
                    assert data["letters"][text.id].tobytes().decode() == text.joined
        return data

    def step(self):
        site = self.chance.choice(self.sites)
        match self.chance.choice(["extract"] * 4 + ["copy", "copy", "gc"]):
            case "extract":
                self.extract(self.chance.randrange(2), site)
            case "copy":
                self.copy(self.other(site), site)
            case "gc" if site.said:
                [folder, *_] = [path for path in site.store.glob("*/*") if len(path.name) == 32]
                with pytest.raises(UsageError, match="'d' uses"):
                    reelcache.gc(site.store, fingerprints=[folder.name], yes=True)
                reelcache.gc(site.store, yes=True)
        if site.said:
            assert reelcache.verify(site.store)["ok"]
            expected = (site.said, set(site.stages), set(site.rows))
            self.pins.append((site, self.check(site).pin(), expected))


@pytest.mark.parametrize(
    ("seed", "steps"),
    [(0, 12), (14, 12), *(pytest.param(seed, 40, marks=pytest.mark.long) for seed in range(30))],
)
def test_a_dataset_is_what_its_sources_say(tmp_path, monkeypatch, seed, steps):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    world = World(tmp_path, seed)
    for _ in range(steps):
        world.step()
    backups = {id(site): Site(tmp_path / f"backup-{site.store.name}") for site in world.sites}
    for site in filter(lambda site: site.said, world.sites):
        reelcache.copy(site.store, backups[id(site)].store, datasets=["d"])
    for site, pin, expected in world.pins:
        world.check(site, pin, expected)
        world.check(backups[id(site)], pin, expected)
