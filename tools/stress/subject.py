"""A store together with its model. Each call changes both, and checks that they still agree."""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import pytest

from pagestore import ConflictError, MissingPageError, NotFoundError, Run, UsageError
from pagestore.pages.backend import Progress, no_progress
from pagestore.run import view_of
from tests import damage
from tools.stress.model import (
    Committed,
    Model,
    Rules,
    check_checkpoint,
    check_replay,
    check_run,
    history_checks,
    require_equal,
)
from tools.stress.sites import Site, form_kinds, require_sound
from tools.stress.states import Event, State, apply, fingerprint, first_state
from tools.stress.verdicts import check_verdicts

_CARRIED = ("decisions", "archives")


@dataclass
class Undoable:
    before: Model
    change: str  # "prune", "rewind" or "deletion"
    committed_since: bool = False
    last_step_left: float = math.inf


class Subject:
    def __init__(self, site: Site, counts: Counter[str], first_state: Callable[[], State] = first_state) -> None:
        self.site = site
        self.counts = counts
        self.first_state = first_state
        self.models: dict[str, Model] = {}
        self.tags: dict[str, Committed] = {}
        self.undoable: dict[str, Undoable] = {}
        self.ever_saved: set[str] = set()
        self._compressions = cycle(["small", "fast"])
        self._open()

    def reopen(self, cache_bytes: int | None) -> None:
        self.close()
        self._open(cache_bytes)

    def receive(self, name: str, model: Model) -> None:
        """Note a run that a copy or an unpack has added."""
        self.handles.pop(name, None)
        self.models[name] = model.changed(epoch=object(), policy=None)

    def prune(self, name: str, rules: Rules) -> None:
        before = self.models[name]
        if before.checkpoints:
            self.leave_a_handle(name)
            model = self.models[name] = self._pruned(before, rules)
            report = self.run(name).prune(**rules._asdict())
            require_equal("the steps that prune keeps", report.kept, [commit.step for commit in model.checkpoints])
            if (model.released, model.journal_start) != (before.released, before.journal_start):
                self.undoable[name] = Undoable(before, "prune")
            self.counts["prunes"] += 1

    def set_policy(self, name: str, rules: Rules | None) -> None:
        self.run(name).set_retention(**rules._asdict() if rules else {})
        self.models[name] = self.models[name].changed(policy=rules)

    def restorable_step(self, name: str, at: int) -> int | None:
        model = self.models[name]
        steps = [step for step in range(model.step, -1, -1) if model.promises(step)]
        return steps[at % len(steps)] if steps else None

    def fork(self, source: str, name: str, step: int) -> None:
        with self._unless_its_archives_are_gone(source, step):
            self.handles[name] = self.run(source).fork(name, step)
            self.models[name] = replace(self.models[source].through(step), pending=(), policy=None)
            self.counts["forks"] += 1

    def rewind(self, name: str, step: int) -> None:
        before = self.models[name]
        self.leave_a_handle(name)
        with self._unless_its_archives_are_gone(name, step):
            self.run(name).rewind(step)
            self.models[name] = before.through(step)
            if step < before.step:
                self.undoable[name] = Undoable(before, "rewind", last_step_left=step)
            self.counts["rewinds"] += 1

    def delete(self, name: str, *, by_overwriting: bool = False) -> None:
        self.leave_a_handle(name)
        self.handles.pop(name, None)
        if by_overwriting:
            self.handles[name] = self.store.run(name, overwrite=True)
            require_equal("the step of a run that starts again", self.handles[name].step, None)
        else:
            self.other.delete_run(name)
        self.undoable[name] = Undoable(self.models.pop(name), "deletion")

    def acknowledge(self, name: str, ids: set[str]) -> None:
        def without_them(model: Model) -> Model:
            return replace(model, pending=tuple(effect for effect in model.pending if effect[0] not in ids))

        self.other.run(name).outbox.acknowledge(*ids)
        self.models[name] = without_them(self.models[name])
        if (undoable := self.undoable.get(name)) and undoable.change != "deletion":
            undoable.before = without_them(undoable.before)

    def undo(self, name: str) -> None:
        if (undoable := self.undoable.pop(name, None)) is None:
            with pytest.raises(NotFoundError):
                self.other.undo(name)
            self.counts["undos refused"] += 1
            return
        restored, model, now = self.other.undo(name), undoable.before, self.models.get(name)
        was_deleted = undoable.change == "deletion"
        if now is not None and (was_deleted or undoable.committed_since):
            assert restored.name not in self.models, f"undoing a {undoable.change} replaced the run {restored.name!r}"
            check_run(self.store.run(name), now)
            taken = tuple(effect for effect in model.pending if was_deleted or effect[1] > undoable.last_step_left)
            self.receive(restored.name, replace(model, pending=taken))
            self.counts["undos under a new name"] += 1
        else:
            require_equal("the name of the restored run", restored.name, name)
            self.handles.pop(name, None)
            epoch = now.epoch if undoable.change == "prune" else object()
            self.models[name] = model.changed(epoch=epoch, policy=(now or model).policy)
            self.counts["undos in place"] += 1
        check_run(restored, self.models[restored.name])

    def gc(self, *, compact: bool, elsewhere: bool = True, progress: Progress = no_progress) -> None:
        self.undoable.clear()
        report = (self.other if elsewhere else self.store).gc(compact=compact, progress=progress)
        self.counts.update(collections=1, deleted_pages=report.deleted_pages, reencoded_pages=report.reencoded_pages)

    def collect(self, *, compact: bool, elsewhere: bool) -> None:
        """With nothing else under way, a collection leaves only what the model retains."""
        store = self.other if elsewhere else self.store
        self.counts += form_kinds(store)
        self.gc(compact=compact, elsewhere=elsewhere)
        if not self.site.has_packs:
            require_equal("the stored pages", damage.stored_pages(store), damage.reached_pages(store).keys())
        if compact or not self.site.has_packs:  # A bucket may keep a few dead pages in packs that are mostly alive.
            kept = [*self.tags.values(), *(commit for model in self.models.values() for commit in model.checkpoints)]
            for released in self.ever_saved - {commit.checkpoint for commit in kept}:
                with pytest.raises(MissingPageError):
                    store.pages.get(released)
        self.check()
        self._use_stale_handles()

    def finish(self) -> None:
        self._use_stale_handles()
        self.collect(compact=True, elsewhere=True)
        self.site.require_nothing_left(self.store)

    def leave_a_handle(self, name: str) -> None:
        self.stale = [*self.stale[-1:], (self.other.run(name), self.models[name])]

    def _pruned(self, model: Model, rules: Rules) -> Model:
        return model.pruned(rules, {commit.checkpoint for commit in self.tags.values()})

    def _follow_policy(self, name: str) -> None:
        """A policy may put its pruning off. When it does prune, it releases just what a prune would."""
        model, run = self.models[name], self.run(name)
        pruned, timeline = self._pruned(model, model.policy), view_of(run).timeline
        if (timeline.checkpoints.size, timeline.journal.start) != (len(model.checkpoints), model.journal_start):
            self.models[name] = pruned
            require_equal("the checkpoints that the policy keeps", timeline.checkpoints.size, len(pruned.checkpoints))
            self.counts["prunes by a policy"] += 1

    @contextmanager
    def _unless_its_archives_are_gone(self, name: str, step: int) -> Iterator[None]:
        """A fork or a rewind may be refused only if the step's archives went with a pruned checkpoint."""
        try:
            yield
        except NotFoundError:
            if not any(commit.checkpoint for commit in self.models[name].way_to(step)[1:]):
                raise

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
            is_undone = (now.commits, now.released) == (known.commits, known.released)
            if is_undone and now.policy != known.policy:
                continue  # The run is as this handle knows it, and a handle takes up a new policy.
            with pytest.raises(ConflictError):
                run.save(known.state())
            with pytest.raises(ConflictError), run.commit() as commit:
                commit.append(("count", 0))
                commit.decide("stale", 0)

    def _open(self, cache_bytes: int | None = None) -> None:
        self.store = self.site.open(cache_bytes=cache_bytes, compression=next(self._compressions))
        self.other = self.store if self.site.location == "memory://" else self.site.open()  # as on another host
        self.handles: dict[str, Run] = {}
        self.stale: list[tuple[Run, Model]] = []

    def close(self) -> None:
        self.store.close()
        self.other.close()

    def run(self, name: str) -> Run:
        if name not in self.handles:
            self.handles[name] = self.store.run(name)
        return self.handles[name]

    def commit(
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
        meanwhile: Callable[[], object] | None = None,
    ) -> None:
        model, run = self.models.get(name, Model()), self.run(name)
        step, state = (model.step + gap, model.state()) if model.commits else (0, self.first_state())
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
                meanwhile()
            emitted = [(commit.emit(["mail", index]), step, ["mail", index]) for index in range(effects)]
        self.models[name] = replace(model, pending=(*model.pending, *emitted))
        saved = commit.checkpoint and commit.checkpoint.id
        written = tuple(changes) if journaled else ()
        self.record(name, step, state, saved, bool(changes) and not journaled, written, decided, kept)

    def record(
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
        if name in self.undoable:
            self.undoable[name].committed_since = True
        if saved and model.policy:
            self._follow_policy(name)

    def check_forms(self) -> None:
        """The checks that need no model, through a handle that remembers nothing."""
        with nullcontext(self.store) if self.other is self.store else self.site.open() as store:
            check_verdicts(store)
            require_sound(store)

    def check(self) -> None:
        store = self.store
        self.check_forms()
        require_equal("the runs", store.runs(), sorted(self.models))
        require_equal("the tags", sorted(store.tags()), sorted(self.tags))
        for name, model in self.models.items():
            check_run(self.run(name), model)
        for tag, commit in self.tags.items():
            check_checkpoint(store.tagged(tag), commit)
