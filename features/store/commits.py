"""Making a dataset's next version."""

from collections.abc import Container, Mapping
from typing import Any

from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.hashing import canonical_json
from reelcache.features.common.progress import notify
from reelcache.features.store.history import History
from reelcache.features.store.legacy.models import is_correction
from reelcache.features.store.merging import merge
from reelcache.features.store.records import SourceRecord, StageRecord, Version
from reelcache.features.store.storage import Storage
from reelcache.features.store.succession import Digests, Succession


class Draft:
    """The next version. It descends from the one that was current when it was begun."""

    source: SourceRecord  # once it is set

    def __init__(
        self,
        storage: Storage,
        name: str,
        *,
        add: bool = False,
        replace: bool = False,
        prune: bool = False,
        is_trial: bool = False,
    ) -> None:
        """A trial is never committed, and so may try out other settings."""
        self.name, self._may_change = name, replace or is_trial
        self.is_replacement = replace or prune
        self._history = History.sound(storage, name)
        self.before, conflicts = self._history.resolve(self._history.heads)
        if conflicts and not replace:
            raise self._history.conflict_error(conflicts)
        before = self.before
        self.version = Version([], dict(before.stages), dict(before.histories), before.call)
        self._succession = Succession(name, before, add, replace, prune)
        self._notes = self._succession.notes  # told once they are true

    def set_stage(self, stage: str, record: StageRecord) -> None:
        """Refuses to change what a stage's name means, unless told to or its rows were wrong."""
        old = self.before.stages.get(stage, record)
        has_rows = any(source.table(old.tables(stage).stored) for source in self.before.sources)
        if is_correction(old, record):
            self.is_replacement = True
            self._notes.append(f"An earlier release computed {stage} otherwise: it is replaced.")
        elif old.fingerprint != record.fingerprint and has_rows and not self._may_change:
            raise UsageError(
                f"Dataset {self.name!r} already has {stage} with other settings: "
                f"{some(changed_settings(old, record), 3)}. Use another --name, or --replace to "
                "point this one at the new features."
            )
        self.version.stages[stage] = record
        history = self.version.histories.get(stage, [])
        if history[-1:] != [record.fingerprint] or stage not in self.before.stages:
            self.version.histories[stage] = [*history, record.fingerprint]

    def set_source(self, source: SourceRecord, found: Digests) -> None:
        """Refuses another source than the dataset's, unless told what to do with it."""
        self.source, self.version.sources = source, self._succession.sources_with(source, found)

    def record(
        self,
        stage: str,
        stored: Mapping[str, Any],
        failures: Mapping[str, str],
        solved: Container[str],
    ) -> None:
        """Note which ids got their rows, which failed, and whose earlier failures are over."""
        source, record = self.source, self.version.stages[stage]
        names = record.tables(stage)
        earlier = source.table(names.stored)
        changed = [id for id, key in stored.items() if earlier.get(id, key) != key]
        histories = {id: [*source.values(names.stored, id), stored[id]] for id in changed}
        source.tables[names.stored] = {**earlier, **stored}
        if histories:  # imported again, with other values
            source.set_values(names.stored, histories)
        reasons = {id: why for id, why in source.table(names.failures).items() if id not in solved}
        source.tables[names.failures] = reasons | dict(failures)

    def commit(self) -> None:
        """Write the version, together with whatever others have written meanwhile."""
        version = self.version
        history = History.sound(self._history.storage, self.name, self._history.tables)
        if dropped := version.drop_orphaned_stages():
            notify(f"Left out {some(dropped)}, made from the replaced features: extract it again.")
        if meanwhile := [head for head in history.heads if head not in self._history.heads]:
            version, conflicts = merge([*history.versions(meanwhile)[0], version])
            if conflicts:
                raise UsageError(
                    f"Dataset {self.name!r} was changed while this ran, and that version "
                    f"disagrees on {some(conflicts)}. It stands. The rows computed here are "
                    "stored: run the command again to list them."
                )
            if self.version.call != self.before.call:
                version.call = self.version.call
        for name in history.damaged.keys() - history.ancestors:
            notify(f"A snapshot of {self.name!r} was damaged. What it alone held needs `extract`.")
            history.set_aside(name)
        history.append(version)
        for note in self._notes:
            notify(note)


def changed_settings(old: StageRecord, new: StageRecord) -> list[str]:
    """Why two stages have different fingerprints, in the words of the user's settings."""
    if old.origin != new.origin:
        return ["one is imported and the other extracted"]
    before, after = old.recipe or old.identity, new.recipe or new.identity
    changes = [
        f"{key}: {before.get(key)} → {after.get(key)}"
        for key in sorted(before.keys() | after.keys())
        if canonical_json(before.get(key)) != canonical_json(after.get(key))
    ]
    changes += [
        f"it reads {n}, which changed" for n, f in new.inputs.items() if old.inputs.get(n) != f
    ]
    hashed = [key for key in new.identity if old.identity.get(key) != new.identity[key]]
    return changes or [f"the {' and '.join(hashed)} changed"]
