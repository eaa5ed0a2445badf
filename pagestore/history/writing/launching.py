"""Launches a job on a run: starts the run if it is new, and otherwise checks that it is this job's and resumes it."""

from collections.abc import Callable
from typing import Any

from pagestore.errors import UsageError
from pagestore.history.environment import require_environment
from pagestore.history.journal import Reducer
from pagestore.history.lookup import find_checkpoint
from pagestore.history.params import capture_params, require_params
from pagestore.history.redo import Redo
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import DISCONTINUITY, Timeline
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.history.writing.open_run import Build, OpenRun
from pagestore.history.writing.resuming import resumed
from pagestore.support.awaitables import not_awaitable
from pagestore.trees.drafts import PageDraft
from pagestore.trees.writer import DraftWriter


def start_or_resume(
    run: OpenRun, init: Callable[[], Any], params: Any, apply: Reducer | None, allow_pickle: bool
) -> tuple[Any, int]:
    """See `Run.resume`."""
    if not callable(init):
        raise UsageError("resume takes a function that builds the first state, such as lambda: state")
    timeline = run.view.timeline
    was_killed_in_init = timeline.step == 0 and timeline.checkpoints.newest is None and timeline.tails.size is not None
    if timeline.step is None or was_killed_in_init:
        run.store.require_writable()
        params_draft = capture_params(run.view, params)
        run.author.redo = Redo.at_the_start(run.view) if was_killed_in_init else None
        state = first_state(run, init, apply)
        commit_step_0(run, params_draft, lambda commit: commit.save(state, allow_pickle=allow_pickle))
        return state, 0
    require_same_setting(run, params)
    return resumed(
        run.view, run.author, lambda saved: saved.load_with_surroundings(allow_pickle), apply, may_go_back=True
    )


def first_state(run: OpenRun, init: Callable[[], Any], apply: Reducer | None = None) -> Any:
    """Call `init`. What changes in the process from here on belongs to the run, and no longer to its set-up."""
    run.author.has_apply = apply is not None
    run.author.start_a_new_run(run.view)
    return not_awaitable(init(), "init")


def commit_step_0(run: OpenRun, params: PageDraft | None, save: Build, time: float | None = None) -> None:
    def build(commit: OpenCommit) -> None:
        save(commit)
        if params:
            commit.set_params(params)

    with run.changing():
        run.checkpoint(0, time, build)


def require_same_setting(run: OpenRun, params: Any) -> None:
    """Raise unless the job has the run's environment and parameters. A run that was just imported takes the job's."""
    view = run.view
    require_environment(view.read(lambda at: at.context.environment), run.author.environment, f"run {run.name!r}")
    if params is None:
        return
    if view.timeline.params or not _is_just_imported(run):
        require_params(view, params)
    elif not run.store.readonly and (draft := capture_params(view, params)):

        def with_params(timeline: Timeline, writer: DraftWriter) -> Timeline:
            changed = timeline.next_version()
            changed.params = writer.write(draft)
            return changed

        run.rewrite(with_params)


def _is_just_imported(run: OpenRun) -> bool:
    """Whether its one state came from a file, perhaps with corrections since."""
    checkpoint: StoredCheckpoint | None = find_checkpoint(run.view)
    while checkpoint and checkpoint.has_flag(DISCONTINUITY) and checkpoint.step == run.step:
        if not checkpoint.manifest.parent:
            return True
        checkpoint = checkpoint.corrected
    return False
