"""A Hypothesis state machine: all that the model retains restores, and after a collection nothing else is left."""

import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from pagestore import ConflictError, NotFoundError, ReplayError
from tools.stress import overlaps, regrets, repeats
from tools.stress.courses import Course
from tools.stress.model import Model, Rules, check_checkpoint, check_replay, check_run, require_equal
from tools.stress.sites import NewSite, form_kinds, require_sound
from tools.stress.states import CHANGES, Event, apply, fingerprint
from tools.stress.subject import Subject
from tools.stress.verdicts import check_verdicts_after_damage

_STEPS = 40
_MOST_TURNS = 3  # for each of the slow rules in one example, since Hypothesis likes to repeat a rule

picks = st.integers(0, 59)
chances = st.integers(0, 2**32).map(random.Random)
names = st.sampled_from("abc")
events = st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 5)), max_size=4)
collections = st.sampled_from([None, None, "gc", "compact"])
retentions = st.builds(Rules, st.integers(1, 4), st.sampled_from([None, 2, 5]), st.booleans())
archives = st.dictionaries(st.sampled_from("xy"), st.none() | st.integers(0, 3), max_size=2)


class Machine(RuleBasedStateMachine):
    def __init__(self, new_site: NewSite, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts
        self.turns = Counter[str]()
        self.mirror = new_site().open()
        self.copied: dict[str, Model] = {}
        self.subject = Subject(new_site(), counts)
        self.models, self.tags = self.subject.models, self.subject.tags

    @initialize(journaled=st.booleans())
    def start(self, journaled: bool) -> None:
        self.subject.commit("a", [], journaled=journaled)
        for seed in range(4):
            self.subject.commit("a", [(CHANGES[seed], seed)], journaled=journaled)
        self.counts += form_kinds(self.subject.store)  # The first rules may prune these away before any collection.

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
    def commit(self, name: str, changes: list[Event], how: str, meanwhile: str | None, **rest: Any) -> None:
        collect = self._collection(meanwhile)
        self.subject.commit(name, changes, journaled="journal" in how, save="save" in how, meanwhile=collect, **rest)

    @rule(pick=picks, seed=picks, count=st.sampled_from([3, 7, 20]), every=st.sampled_from([1, 1, 3]))
    def simulate(self, pick: int, seed: int, count: int, every: int) -> None:
        name, chance = self._pick(pick), random.Random(seed)
        usual = chance.sample(CHANGES[:-1], 3)
        for index in range(count):
            changes = [(change, chance.randrange(50)) for change in usual]
            self.subject.commit(name, changes, save=index % every == 0, keys=[chance.randrange(40)])

    @precondition(lambda self: self.turns["repeat_itself"] < _MOST_TURNS)
    @rule(pick=picks, chance=chances)
    def repeat_itself(self, pick: int, chance: random.Random) -> None:
        self.turns["repeat_itself"] += 1
        repeats.repeat_itself(self.subject, self._pick(pick), Course.chosen(chance), chance)

    @precondition(lambda self: self.turns["overlap"] < _MOST_TURNS)
    @rule(chance=chances)
    def overlap(self, chance: random.Random) -> None:
        self.turns["overlap"] += 1
        overlaps.overlap(self.subject, chance, array=chance.choice(overlaps.OTHER_ARRAYS))

    @precondition(lambda self: self.turns["damage_a_copy"] < _MOST_TURNS)
    @rule(chance=chances)
    def damage_a_copy(self, chance: random.Random) -> None:
        self.turns["damage_a_copy"] += 1
        self.counts += check_verdicts_after_damage(self.subject.site, self.subject.store, chance)

    @rule(pick=picks, change=st.sampled_from(["poke", "flip", "pay", "shift"]), meanwhile=collections)
    def keep_only_the_newest(self, pick: int, change: str, meanwhile: str | None) -> None:
        """Long enough for a delta to skip back to a page that is no checkpoint's any more."""
        collect = self._collection(meanwhile)
        for seed in range(17):
            self.subject.commit(self._pick(pick), [(change, seed)], meanwhile=collect if seed % 3 == 2 else None)
            self.prune(pick, Rules(keep_last=1, drop_journal=True))

    @rule(pick=picks, key=st.integers(0, 720), gone=st.integers(0, 720), whole_array=st.booleans())
    def update(self, pick: int, key: int, gone: int, whole_array: bool) -> None:
        name = self._pick(pick)
        model, run = self.models[name], self.subject.run(name)
        state = model.state()
        changes: dict[Any, Any] = {("agents", key): -0.5}
        state["agents"][key] = -0.5
        if whole_array:
            apply(state, ("poke", key))
            changes |= {("field",): state["field"], ("tide",): state["tide"]}
        deletions = [] if state["agents"].pop(gone, None) is None else [("agents", gone)]
        if not model.checkpoints or model.checkpoints[-1].position < model.position:
            with pytest.raises((NotFoundError, ReplayError)):
                run.update(changes, deletions)
            return
        checkpoint = run.update(changes, deletions)
        self.subject.record(name, checkpoint.step, state, checkpoint.id, unjournaled=True)

    @rule(pick=picks, at=picks, name=names)
    def fork(self, pick: int, at: int, name: str) -> None:
        source = self._pick(pick)
        if (step := self.subject.restorable_step(source, at)) is None:
            return
        if name in self.models:
            with pytest.raises(ConflictError):
                self.subject.run(source).fork(name, step)
        else:
            self.subject.fork(source, name, step)

    @rule(pick=picks, back=st.integers(0, 12))
    def fork_at_any_step(self, pick: int, back: int) -> None:
        """Where the model promises nothing, the fork or its load may be refused, but never wrong."""
        name = self._pick(pick)
        model = self.models[name]
        step = max(model.step - back, 0)
        with suppress(NotFoundError):
            fork = self.subject.run(name).fork("probe", step)
            if model.way_to(step)[0].position >= model.journal_start:  # Or else it is that checkpoint alone.
                for reducer in (None, apply):
                    with suppress(NotFoundError, ReplayError):
                        found = fingerprint(fork.load(apply=reducer))
                        require_equal(f"the state of {fork}", found, model.way_to(step)[-1].fingerprint)
            self.subject.store.delete_run("probe")

    @rule(pick=picks, at=picks)
    def rewind(self, pick: int, at: int) -> None:
        name = self._pick(pick)
        if (step := self.subject.restorable_step(name, at)) is not None:
            self.subject.rewind(name, step)

    @rule(pick=picks, rules=retentions)
    def prune(self, pick: int, rules: Rules) -> None:
        self.subject.prune(self._pick(pick), rules)

    @rule(pick=picks, rules=st.none() | retentions)
    def set_policy(self, pick: int, rules: Rules | None) -> None:
        self.subject.set_policy(self._pick(pick), rules)

    @rule(pick=picks)
    def undo(self, pick: int) -> None:
        candidates = [*sorted(self.subject.undoable), self._pick(pick)]
        self.subject.undo(candidates[pick % len(candidates)])

    @precondition(lambda self: self.turns["regret"] < 2 * _MOST_TURNS)
    @rule(pick=picks, chance=chances)
    def regret(self, pick: int, chance: random.Random) -> None:
        self.turns["regret"] += 1
        regrets.regret(self.subject, self._pick(pick), chance)

    @rule(pick=picks, rules=retentions, collect=st.booleans())
    def restore_from_a_backup(self, pick: int, rules: Rules, collect: bool) -> None:
        regrets.restore_from_a_backup(self.subject, self._pick(pick), rules, collect=collect)

    @rule(pick=picks, at=picks, tag=st.sampled_from("st"))
    def tag_or_untag(self, pick: int, at: int, tag: str) -> None:
        name = self._pick(pick)
        if self.tags.pop(tag, None):
            self.subject.store.delete_tag(tag)
        elif checkpoints := self.models[name].checkpoints:
            self.tags[tag] = checkpoints[at % len(checkpoints)]
            self.subject.run(name).tag(tag, self.tags[tag].step)

    @precondition(lambda self: len(self.models) > 1)
    @rule(pick=picks)
    def delete(self, pick: int) -> None:
        self.subject.delete(self._pick(pick))

    @rule(pick=picks, which=st.lists(picks, min_size=1, max_size=4))
    def acknowledge(self, pick: int, which: list[int]) -> None:
        name = self._pick(pick)
        if pending := self.models[name].pending:
            self.subject.acknowledge(name, {pending[index % len(pending)][0] for index in which})

    @rule(compact=st.booleans(), elsewhere=st.booleans())
    def collect(self, compact: bool, elsewhere: bool) -> None:
        self.subject.collect(compact=compact, elsewhere=elsewhere)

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
        self.subject.store.copy_to(self.mirror)
        for name, model in self.models.items():
            run = self.mirror.run(name)
            require_equal(f"the policy of the mirror's {run}", run.retention, None)
            if name not in self.copied:
                check_run(run, replace(model, policy=None))
            check_replay(run, model, model.step)
            for commit in model.checkpoints:
                check_checkpoint(run.checkpoint(commit.step), commit)
        for tag, commit in self.tags.items():
            check_checkpoint(self.mirror.tagged(tag), commit)
        require_sound(self.mirror)
        self.copied = dict(self.models)
        self.counts["copies"] += 1

    @rule(pick=picks, name=names)
    def pack_and_unpack(self, pick: int, name: str) -> None:
        source = self._pick(pick)
        if name not in self.models:
            with tempfile.TemporaryDirectory() as folder:
                self.subject.store.pack(source, f"{folder}/run")
                self.subject.other.unpack(f"{folder}/run", name)
            self.subject.receive(name, self.models[source])
            self.counts["unpacked runs"] += 1

    @precondition(lambda self: self.subject.site.location != "memory://")
    @rule(cache_bytes=st.sampled_from([None, 0, 40_000]))
    def reopen(self, cache_bytes: int | None) -> None:
        self.subject.reopen(cache_bytes)

    def teardown(self) -> None:
        with self.mirror, closing(self.subject):
            if self.models and sys.exception() is None:
                self.subject.finish()
                self.counts["examples"] += 1

    def _pick(self, pick: int) -> str:
        return sorted(self.models)[pick % len(self.models)]

    def _collection(self, kind: str | None) -> Callable[[], None] | None:
        return partial(self.subject.gc, compact=kind == "compact") if kind else None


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
