"""A Hypothesis state machine: all that the model retains restores, and after a collection nothing else is left."""

import pickle
import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from pagestore import ConflictError, MissingPageError, NotFoundError, ReplayError, Run, UsageError
from tests import damage
from tools.stress.model import (
    Committed,
    Model,
    check_checkpoint,
    check_replay,
    check_run,
    history_checks,
    require_equal,
)
from tools.stress.sites import NewSite, form_kinds, require_sound
from tools.stress.states import CHANGES, Event, apply, fingerprint

_STEPS = 40
_CARRIED = ("decisions", "archives")

picks = st.integers(0, 59)
names = st.sampled_from("abc")
events = st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 5)), max_size=4)
collections = st.sampled_from([None, None, "gc", "compact"])
archives = st.dictionaries(st.sampled_from("xy"), st.none() | st.integers(0, 3), max_size=2)


class Machine(RuleBasedStateMachine):
    def __init__(self, new_site: NewSite, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts
        self.mirror = new_site().open()
        self.copied: dict[str, Model] = {}
        self.site = new_site()
        self.models: dict[str, Model] = {}
        self.tags: dict[str, Committed] = {}
        self.ever_saved: set[str] = set()
        self._open()

    @initialize(journaled=st.booleans())
    def start(self, journaled: bool) -> None:
        self._commit("a", [], journaled=journaled)
        for seed in range(4):
            self._commit("a", [(CHANGES[seed], seed)], journaled=journaled)

    @rule(
        name=names,
        changes=events,
        gap=st.sampled_from([1, 1, 0, 3]),
        how=st.sampled_from(["journal and save", "journal", "save"]),
        keys=st.lists(st.integers(0, 39), max_size=5),
        retained=archives,
        effects=st.integers(0, 4),
        meanwhile=collections,
    )
    def commit(self, name: str, changes: list[Event], how: str, **rest: Any) -> None:
        self._commit(name, changes, journaled="journal" in how, save="save" in how, **rest)

    @rule(pick=picks, seed=picks, count=st.sampled_from([3, 7, 20]), every=st.sampled_from([1, 1, 3]))
    def simulate(self, pick: int, seed: int, count: int, every: int) -> None:
        name, chance = self._pick(pick), random.Random(seed)
        usual = chance.sample(CHANGES[:-1], 3)
        for index in range(count):
            changes = [(change, chance.randrange(50)) for change in usual]
            self._commit(name, changes, save=index % every == 0, keys=[chance.randrange(40)])

    @rule(pick=picks, change=st.sampled_from(["poke", "flip", "pay", "shift"]), meanwhile=collections)
    def keep_only_the_newest(self, pick: int, change: str, meanwhile: str | None) -> None:
        """Long enough for a delta to skip back to a page that is no checkpoint's any more."""
        for seed in range(17):
            self._commit(self._pick(pick), [(change, seed)], meanwhile=meanwhile if seed % 3 == 2 else None)
            self.prune(pick, keep_last=1, keep_every=None, drop=True)

    @rule(pick=picks, key=st.integers(0, 720), gone=st.integers(0, 720), whole_array=st.booleans())
    def update(self, pick: int, key: int, gone: int, whole_array: bool) -> None:
        name = self._pick(pick)
        model, run = self.models[name], self._run(name)
        state = model.state()
        changes: dict[Any, Any] = {("agents", key): -0.5}
        state["agents"][key] = -0.5
        if whole_array:
            changes[("field",)] = apply(state, ("poke", key))["field"]
        deletions = [] if state["agents"].pop(gone, None) is None else [("agents", gone)]
        if not model.checkpoints or model.checkpoints[-1].position < model.position:
            with pytest.raises((NotFoundError, ReplayError)):
                run.update(changes, deletions)
            return
        checkpoint = run.update(changes, deletions)
        self._record(name, checkpoint.step, state, checkpoint.id, unjournaled=True)

    @rule(pick=picks, at=picks, name=names)
    def fork(self, pick: int, at: int, name: str) -> None:
        source = self._pick(pick)
        if (step := self._restorable_step(source, at)) is None:
            return
        if name in self.models:
            with pytest.raises(ConflictError):
                self._run(source).fork(name, step)
        elif self._cut(source, step, lambda: self.handles.update({name: self._run(source).fork(name, step)})):
            self.models[name] = replace(self.models[source].through(step), pending=())
            self.counts["forks"] += 1

    @rule(pick=picks, back=st.integers(0, 12))
    def fork_at_any_step(self, pick: int, back: int) -> None:
        """Where the model promises nothing, the fork or its load may be refused, but never wrong."""
        name = self._pick(pick)
        model = self.models[name]
        step = max(model.step - back, 0)
        with suppress(NotFoundError):
            fork = self._run(name).fork("probe", step)
            if model.way_to(step)[0].position >= model.journal_start:  # Or else it is that checkpoint alone.
                for reducer in (None, apply):
                    with suppress(NotFoundError, ReplayError):
                        found = fingerprint(fork.load(apply=reducer))
                        require_equal(f"the state of {fork}", found, model.way_to(step)[-1].fingerprint)
            self.store.delete_run("probe")

    @rule(pick=picks, at=picks)
    def rewind(self, pick: int, at: int) -> None:
        name = self._pick(pick)
        self._leave_a_handle(name)
        step = self._restorable_step(name, at)
        if step is not None and self._cut(name, step, lambda: self._run(name).rewind(step)):
            self.models[name] = self.models[name].through(step)
            self.counts["rewinds"] += 1

    @rule(pick=picks, keep_last=st.integers(1, 4), keep_every=st.sampled_from([None, 2, 5]), drop=st.booleans())
    def prune(self, pick: int, keep_last: int, keep_every: int | None, drop: bool) -> None:
        name = self._pick(pick)
        if self.models[name].checkpoints:
            self._leave_a_handle(name)
            tagged = {commit.checkpoint for commit in self.tags.values()}
            model = self.models[name] = self.models[name].pruned(keep_last, keep_every, drop, tagged)
            report = self._run(name).prune(keep_last=keep_last, keep_every=keep_every, drop_journal=drop)
            require_equal("the steps that prune keeps", report.kept, [commit.step for commit in model.checkpoints])
            self.counts["prunes"] += 1

    @rule(pick=picks, at=picks, tag=st.sampled_from("st"))
    def tag_or_untag(self, pick: int, at: int, tag: str) -> None:
        name = self._pick(pick)
        if self.tags.pop(tag, None):
            self.store.delete_tag(tag)
        elif checkpoints := self.models[name].checkpoints:
            self.tags[tag] = checkpoints[at % len(checkpoints)]
            self._run(name).tag(tag, self.tags[tag].step)

    @precondition(lambda self: len(self.models) > 1)
    @rule(pick=picks)
    def delete(self, pick: int) -> None:
        name = self._pick(pick)
        self._leave_a_handle(name)
        self.other.delete_run(name)
        del self.models[name]
        self.handles.pop(name, None)

    @rule(pick=picks, which=st.lists(picks, min_size=1, max_size=4))
    def acknowledge(self, pick: int, which: list[int]) -> None:
        name = self._pick(pick)
        if pending := self.models[name].pending:
            ids = {pending[index % len(pending)][0] for index in which}
            self.other.run(name).outbox.acknowledge(*ids)
            self.models[name] = replace(self.models[name], pending=tuple(e for e in pending if e[0] not in ids))

    @rule(compact=st.booleans(), elsewhere=st.booleans())
    def collect(self, compact: bool, elsewhere: bool) -> None:
        store = self.other if elsewhere else self.store
        self.counts += form_kinds(store)
        report = store.gc(compact=compact)
        self.counts.update(collections=1, deleted_pages=report.deleted_pages, reencoded_pages=report.reencoded_pages)
        if not self.site.is_s3:
            require_equal("the stored pages", damage.stored_pages(store), damage.reached_pages(store).keys())
        if compact or not self.site.is_s3:  # A bucket may keep a few dead pages in packs that are mostly alive.
            kept = [*self.tags.values(), *(commit for model in self.models.values() for commit in model.checkpoints)]
            for released in self.ever_saved - {commit.checkpoint for commit in kept}:
                with pytest.raises(MissingPageError):
                    store.pages.get(released)
        self._check()
        self._use_stale_handles()

    @precondition(lambda self: self.copied != self.models)
    @rule(pick=picks)
    def copy(self, pick: int) -> None:
        """Bring a mirror up to date. A run is deleted there first if it was rewound, or its journal has left a gap."""
        for tag in self.mirror.tags():
            self.mirror.delete_tag(tag)
        for name, known in list(self.copied.items()):
            now = self.models.get(name, Model())
            if now.epoch is not known.epoch or now.journal_start > known.position:
                self.mirror.delete_run(name)
                del self.copied[name]
        if pick % 2:
            self.mirror.gc()
        self.store.copy_to(self.mirror)
        for name, model in self.models.items():
            run = self.mirror.run(name)
            if name not in self.copied:
                check_run(run, model)
            check_replay(run, model, model.step)
            for commit in model.checkpoints:
                check_checkpoint(run.checkpoint(commit.step), commit)
        for tag, commit in self.tags.items():
            check_checkpoint(self.mirror.tagged(tag), commit)
        self.copied = dict(self.models)
        self.counts["copies"] += 1

    @rule(pick=picks, name=names)
    def pack_and_unpack(self, pick: int, name: str) -> None:
        source = self._pick(pick)
        if name not in self.models:
            with tempfile.TemporaryDirectory() as folder:
                self.store.pack(source, f"{folder}/run")
                self.other.unpack(f"{folder}/run", name)
            self.handles.pop(name, None)
            self.models[name] = self.models[source].changed(epoch=object())
            self.counts["unpacked runs"] += 1

    @precondition(lambda self: self.site.location != "memory://")
    @rule(cache_bytes=st.sampled_from([None, 0, 40_000]))
    def reopen(self, cache_bytes: int | None) -> None:
        self._close()
        self._open(cache_bytes)

    def teardown(self) -> None:
        try:
            if self.models and sys.exception() is None:
                self._use_stale_handles()
                self.collect(compact=True, elsewhere=True)
                require_sound(self.store)
                self.site.require_nothing_left(self.store)
                self.counts["examples"] += 1
        finally:
            self._close()
            self.mirror.close()

    def _leave_a_handle(self, name: str) -> None:
        self.stale = [*self.stale[-1:], (self.other.run(name), self.models[name])]

    def _use_stale_handles(self) -> None:
        """They read what they knew or raise `NotFoundError`, and they write nothing."""
        for run, known in self.stale:
            now = self.models.get(run.name, Model())
            if now.revision is known.revision:
                continue
            self.counts["stale handles"] += 1
            listing, journal, decisions = history_checks(run, known)
            with suppress(NotFoundError):
                journal()
            with suppress(*[NotFoundError] * (now.epoch is not known.epoch)):
                decisions()
            if (now.epoch, now.released) == (known.epoch, known.released):
                listing()
            for commit in known.checkpoints[-5:]:
                retained = now.epoch is known.epoch and commit.step not in now.released
                with suppress(*[NotFoundError] * (not retained)):
                    check_checkpoint(run.checkpoint(commit.step), commit)
            for commit in known.checkpoints[-2:]:
                with suppress(NotFoundError):
                    run.tag("stale", commit.step)
                    check_checkpoint(self.store.tagged("stale"), commit)
                    self.store.delete_tag("stale")
            check_replay(run, replace(known, released=frozenset(c.step for c in known.commits)), known.step)
            with pytest.raises(ConflictError):
                run.save(known.state())
            with pytest.raises(ConflictError), run.commit() as commit:
                commit.append(("count", 0))
                commit.decide("stale", 0)

    def _open(self, cache_bytes: int | None = None) -> None:
        self.store = self.site.open(cache_bytes=cache_bytes)
        self.other = self.store if self.site.location == "memory://" else self.site.open()  # as on another host
        self.handles: dict[str, Run] = {}
        self.stale: list[tuple[Run, Model]] = []

    def _close(self) -> None:
        self.store.close()
        self.other.close()

    def _pick(self, pick: int) -> str:
        return sorted(self.models)[pick % len(self.models)]

    def _run(self, name: str) -> Run:
        if name not in self.handles:
            self.handles[name] = self.store.run(name)
        return self.handles[name]

    def _restorable_step(self, name: str, at: int) -> int | None:
        model = self.models[name]
        steps = [step for step in range(model.step, -1, -1) if model.promises(step)]
        return steps[at % len(steps)] if steps else None

    def _cut(self, name: str, step: int, cut: Any) -> bool:
        """Fork or rewind. It may be refused only if the step's archives went with a pruned checkpoint."""
        try:
            cut()
        except NotFoundError:
            if not any(commit.checkpoint for commit in self.models[name].way_to(step)[1:]):
                raise
            return False
        return True

    def _commit(
        self,
        name: str,
        changes: list[Event],
        *,
        gap: int = 1,
        journaled: bool = True,
        save: bool = True,
        keys: Any = (),
        retained: Any = (),
        effects: int = 0,
        meanwhile: str | None = None,
    ) -> None:
        model, run = self.models.get(name, Model()), self._run(name)
        step, state = 0 if model.step is None else model.step + gap, model.state()
        if save and model.checkpoints and model.checkpoints[-1].step == step:
            with pytest.raises(UsageError):
                run.save(state, step)
            return
        decided, kept = (dict(getattr(model.commits[-1], part)) if model.commits else {} for part in _CARRIED)
        changes = changes or ([] if save else [("count", 0)])
        with run.commit(step, time=step / 2) as commit:
            for event in changes:
                apply(state, event)
                if journaled:
                    commit.append(event)
            if save:
                commit.save(state)
            for key in keys:
                commit.decide(key, decided.setdefault(key, {"step": step}))
            for archive, seed in dict(retained).items():
                if seed is not None:
                    kept[archive] = [*range(900), seed]
                    commit.retain(archive, kept[archive])
                elif kept.pop(archive, None):
                    commit.release(archive)
            if meanwhile:
                self.other.gc(compact=meanwhile == "compact")
            emitted = [(commit.emit(["mail", index]), step, ["mail", index]) for index in range(effects)]
        self.models[name] = replace(model, pending=(*model.pending, *emitted))
        saved = commit.checkpoint and commit.checkpoint.id
        written = tuple(changes) if journaled else ()
        self._record(name, step, state, saved, bool(changes) and not journaled, written, decided, kept)

    def _record(
        self, name: str, step: int, state: Any, saved: str | None, unjournaled: bool, written: Any = (), *carried: Any
    ) -> None:
        model = self.models[name]
        carried = carried or tuple(getattr(model.commits[-1], part) for part in _CARRIED)
        position = model.position + len(written)
        done = Committed(step, written, position, *carried, pickle.dumps(state), fingerprint(state), saved, unjournaled)
        commits, released = model.commits, model.released
        if saved and step in released:  # After a rewind, a pruned checkpoint's step can take another.
            commits = tuple(replace(commit, checkpoint=None) if commit.step == step else commit for commit in commits)
            released -= {step}
        self.models[name] = model.changed(commits=(*commits, done), step=step, released=released)
        self.ever_saved |= {saved} if saved else set()
        self.counts["commits"] += 1

    def _check(self) -> None:
        store = self.store
        require_equal("the runs", store.runs(), sorted(self.models))
        require_equal("the tags", sorted(store.tags()), sorted(self.tags))
        for name, model in self.models.items():
            check_run(self._run(name), model)
        for tag, commit in self.tags.items():
            check_checkpoint(store.tagged(tag), commit)


def run_machine(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    settings = hypothesis.settings(
        max_examples=count,
        stateful_step_count=_STEPS,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],  # Shrinking would take minutes.
    )
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: Machine(new_site, counts)), settings=settings)
    return counts
