"""Running what is left of a job on Ray, and crowning its winner."""

import contextlib
import importlib
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from orchestrator import environment
from orchestrator.config.data import is_function
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError, OrchestratorError, RunError
from orchestrator.jobs import best
from orchestrator.jobs.baselines import Baselines
from orchestrator.jobs.datasets import prepare_for
from orchestrator.jobs.in_process import InProcess
from orchestrator.jobs.leases import Context
from orchestrator.jobs.signals import Signals
from orchestrator.report.winner import write_winner
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import ENDED, JobState
from orchestrator.search.idle_keys import keys_that_changed_no_score
from orchestrator.search.planner import Planner
from orchestrator.search.queue import TrialQueue
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.cluster.spares import Spares
    from orchestrator.jobs.driver import Driver


def execute(
    experiment: Experiment,
    journal: Journal,
    run: Folder,
    signals: Signals,
    address: str | None,
    tick: Callable[[], None],
    in_process: bool,
    before_training: Callable[[], None],
) -> None:
    """Ray is started only if there is something to run.

    `before_training` is called once the cluster has been found fit for the job.
    """
    state = journal.state
    planner = Planner(experiment, journal)
    context = Context(journal, TrialQueue(journal), signals, experiment.scaling.max_failures)
    baselines = Baselines(journal, signals)

    def tick_both() -> None:
        baselines.tick()
        tick()

    with contextlib.closing(baselines), contextlib.ExitStack() as stack:
        driver: Driver | InProcess | None = None

        def start() -> "Driver | InProcess":
            if in_process:
                return InProcess(experiment, planner, context, run, tick_both, baselines)
            from orchestrator.cluster.slot import TRAIN_VARIABLES

            stack.enter_context(environment.variables(**TRAIN_VARIABLES))
            private, spares = stack.enter_context(_cluster(address, experiment, journal, signals))
            from orchestrator.jobs.driver import Driver

            started = Driver(
                experiment, planner, context, run, private, spares, tick_both, baselines
            )
            return stack.enter_context(contextlib.closing(started))

        if planner.outstanding():
            driver = start()
            before_training()
            driver.train()
        if context.failure:
            raise context.failure.as_error()
        winner = planner.choose_winner()
        if winner and not experiment.run and best.is_being_replayed(winner, run):
            winner = None
        if winner:
            best.fill_best(winner, run, journal)
            stopped = state.kind == "sweep" and winner.status == "stopped"
            if experiment.run and stopped and not planner.outstanding():
                journal.notice(
                    f"Trial {winner.key} has won although it was stopped, so best/ lacks what "
                    "your code saves at its end. Train winner.yaml to run it whole."
                )
            if state.kind == "sweep":
                write_winner(planner.experiment_for(winner), run)
            journal.record("won", trial=winner.key)
            for key in () if planner.outstanding() else keys_that_changed_no_score(state):
                journal.notice(
                    f"Warning: {key} is swept, but trials that differ in it have the very same "
                    "scores. See whether the code uses it."
                )
        if signals.received and planner.outstanding():
            raise KeyboardInterrupt
        if winner and not (experiment.run or winner.key in state.tested or planner.outstanding()):
            (driver or start()).test(winner)
            if winner.key not in state.tested:
                raise KeyboardInterrupt
        if winner and winner.key in state.tested:
            stack.close()  # Baselines need no cluster.
            won = planner.experiment_for(winner)
            baselines.finish(winner, won, partial(prepare_for, journal, run, won, "local"), tick)


def _import_driver() -> None:
    """Before joining: another node on this machine may then unpack a submitted job's files anew."""
    for module in (
        "orchestrator.jobs.driver",
        "orchestrator.cluster.process_group",
        "ray.train.torch",
    ):
        importlib.import_module(module)


@contextlib.contextmanager
def _cluster(
    address: str | None, experiment: Experiment, journal: Journal, signals: Signals
) -> Iterator[tuple[bool, "Spares | None"]]:
    from orchestrator.cluster.connect import connect_job

    own_tasks = not experiment.run and any(map(is_function, experiment.data.sources().values()))
    with contextlib.ExitStack() as stack:
        try:
            connected = stack.enter_context(
                connect_job(
                    address,
                    lambda text: journal.record("notice", text=text),
                    own_tasks,
                    _import_driver,
                )
            )
        except SystemExit:
            signals.received = signal.SIGTERM  # Ray's own handler had it
            raise KeyboardInterrupt from None
        finally:
            signals.claim()
        yield connected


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
    elif state.ranked():
        budget = state.settings.get("sweep", {}).get("time_budget")
        advice = "Raise sweep.time_budget." if budget else "Resume with more sweep.trials."
        error = kind(f"No trial has come to the end of all its folds. {advice}")
    elif all(trial.status == "failed" for trial in trials):
        error = kind(f"All {len(trials)} trials failed.")
    else:
        error = kind(f"No trial gave a usable {state.metric}: see why in `orchestrator status`.")
    for text in errors[:3]:
        error.add_note(text)  # for Python's traceback; the console has shown it already
    return error
