"""Running what is left of a job on Ray, and crowning its winner."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from orchestrator import environment
from orchestrator.checkpoint.model_folder import whole_description
from orchestrator.cluster.connect import connect
from orchestrator.cluster.slot import TRAIN_VARIABLES
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError, OrchestratorError, RunError
from orchestrator.jobs.driver import Driver
from orchestrator.jobs.leases import Context
from orchestrator.jobs.signals import Signals
from orchestrator.report.winner import write_winner
from orchestrator.runs import layout
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import ENDED, JobState, TrialState
from orchestrator.search.idle_keys import keys_that_changed_no_score
from orchestrator.search.planner import Planner
from orchestrator.search.queue import TrialQueue
from orchestrator.storage import Folder


def execute(
    experiment: Experiment,
    journal: Journal,
    run: Folder,
    signals: Signals,
    address: str | None,
    tick: Callable[[], None],
) -> None:
    """Ray is started only if there is something to run."""
    state = journal.state
    planner = Planner(experiment, journal)
    context = Context(journal, TrialQueue(journal), signals, experiment.scaling.max_failures)
    with contextlib.ExitStack() as stack:
        driver: Driver | None = None

        def start() -> Driver:
            stack.enter_context(environment.variables(**TRAIN_VARIABLES))
            private = stack.enter_context(_cluster(address, journal, signals))
            started = Driver(experiment, planner, context, run, private, tick)
            return stack.enter_context(contextlib.closing(started))

        if planner.outstanding():
            driver = start()
            driver.train()
        if context.storage_failure:
            raise context.storage_failure.as_error()
        if winner := planner.choose_winner():
            if state.kind == "sweep":
                _copy_best(winner, run, journal)
                write_winner(planner.experiment_for(winner), run)
            journal.record("won", trial=winner.key)
            for key in () if planner.outstanding() else keys_that_changed_no_score(state):
                journal.notice(
                    f"Warning: {key} is swept, but trials that differ in it have the very same "
                    "scores. See whether the code uses it."
                )
        if signals.received and planner.outstanding():
            raise KeyboardInterrupt
        if winner and winner.key not in state.tested and not planner.outstanding():
            (driver or start()).test(winner)
            if winner.key not in state.tested:
                raise KeyboardInterrupt


def _copy_best(winner: TrialState, run: Folder, journal: Journal) -> None:
    """Only a whole model is copied, and never over a whole copy of itself."""
    source, target = layout.trial_folder(run, "sweep", winner.key) / layout.BEST, run / layout.BEST
    metric = journal.state.metric
    if held := whole_description(target):
        own = whole_description(source)
        scored = (held["step"], held["metrics"].get(metric)) == (
            winner.best_step,
            winner.score(metric),
        )
        if scored and not own:
            journal.notice(f"The model in {source} is damaged. Its copy in best/ is whole.")
        if scored and own in (None, held):
            return
    if not whole_description(source):
        raise RunError(
            f"Trial {winner.key} has won, but its model in {source} is damaged, so best/ is as it "
            "was. Restore that folder from a copy."
        )
    target.write_together({name: source.read(name) for name in source.files()})


@contextlib.contextmanager
def _cluster(address: str | None, journal: Journal, signals: Signals) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            private = stack.enter_context(
                connect(address, lambda text: journal.record("notice", text=text))
            )
        except SystemExit:
            signals.received = signal.SIGTERM  # Ray's own handler had it
            raise KeyboardInterrupt from None
        finally:
            signals.claim()
        yield private


def verdict(state: JobState) -> OrchestratorError | None:
    """Why a job whose trials have had their turn is not finished."""
    trials = list(state.trials.values())
    if waiting := [trial for trial in trials if trial.status not in ENDED]:
        return RunError(f"{len(waiting)} of the trials stopped at a checkpoint before their end.")
    if state.winner:
        return None
    errors = list(dict.fromkeys(trial.error for trial in trials if trial.error))
    kind = InputError if trials and all(t.cause == "input" for t in trials) else RunError
    if state.kind == "train" and trials and trials[0].cause != "code":
        reason = trials[0].error or f"The run {trials[0].status}. {trials[0].reason or ''}"
        return kind(reason.strip())
    if state.kind == "train":
        error = kind("The run failed.")
    elif all(trial.status == "failed" for trial in trials):
        error = kind(f"All {len(trials)} trials failed.")
    else:
        error = kind(f"No trial gave a usable {state.metric}: see why in `orchestrator status`.")
    for text in errors[:3]:
        error.add_note(text)  # for Python's traceback; the console has shown it already
    return error
