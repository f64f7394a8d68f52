"""Running what is left of a job, and choosing its winner."""

import contextlib
import importlib
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

from orchestrator import environment
from orchestrator.checkpoint.model_folder import whole_description
from orchestrator.config.experiment import Experiment
from orchestrator.control.backend import Backend, JobContext
from orchestrator.control.controller import Controller
from orchestrator.control.datasets import prepare_for
from orchestrator.control.events import Event, Interrupted, TestRequested
from orchestrator.control.local_backend import LocalBackend
from orchestrator.control.loop import EarlyClaim, Loop
from orchestrator.errors import InputError, OrchestratorError, RunError
from orchestrator.jobs import best
from orchestrator.jobs.baselines import Baselines
from orchestrator.jobs.first_rung import record_first_rung
from orchestrator.jobs.signals import Signals
from orchestrator.jobs.stopping import StopRequests
from orchestrator.report import search_results
from orchestrator.report.winner import write_winner
from orchestrator.runs import layout
from orchestrator.runs.journal import Journal, read_events
from orchestrator.runs.state import ENDED, JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.idle_keys import keys_that_changed_no_score
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay
from orchestrator.storage import Folder
from orchestrator.worker.runners import runner_for

if TYPE_CHECKING:
    from orchestrator.cluster.connect import Connection


class Execution:
    def __init__(
        self,
        experiment: Experiment,
        journal: Journal,
        run: Folder,
        signals: Signals,
        tick: Callable[[], None],
    ) -> None:
        """`tick` does the job's other work, and is called several times a second."""
        self._experiment, self._runner = experiment, runner_for(experiment)
        self._journal, self._state, self._run = journal, journal.state, run
        self._signals, self._tick_job = signals, tick
        self._planner = Planner(experiment, journal)
        self._baselines = Baselines(journal, signals)
        self._stop_requests = StopRequests(run, journal, signals)

    def run(
        self, address: str | None, in_process: bool, before_training: Callable[[], None]
    ) -> None:
        """Run the remaining trials and test the winner. Ray starts only if there is work for it.

        `before_training` is called once the cluster has been found fit for the job.
        """
        with contextlib.closing(self._baselines), contextlib.closing(self._stop_requests):
            with contextlib.ExitStack() as stack:
                loop = None
                if self._planner.outstanding():
                    backend = stack.enter_context(self._backend(address, in_process))
                    before_training()
                    if self._state.kind == "sweep":
                        self._choose_first_rung(backend, in_process)
                    loop = self._loop(backend)
                    loop.run()
                    search_results.warm_up(len(self._state.searched))
                winner = self._record_winner()
                if self._signals.received and self._planner.outstanding():
                    raise KeyboardInterrupt
                untested = self._untested(winner) if winner else []
                if untested:
                    if loop is None:
                        backend = stack.enter_context(self._backend(address, in_process))
                        loop = self._loop(backend)
                    loop.run(*map(TestRequested, untested))
                    if any(key not in self._state.tested for key in untested):
                        raise KeyboardInterrupt
            if winner and winner.key in self._state.tested:  # Baselines need no cluster.
                winning_experiment = self._planner.experiment_for(winner)
                prepare = partial(
                    prepare_for, self._journal, self._run, winning_experiment, "local"
                )
                self._baselines.finish(
                    winner, winning_experiment, prepare, self._tick_without_trials
                )

    def _choose_first_rung(self, backend: Backend, in_process: bool) -> None:
        claim = EarlyClaim(backend, self._journal)

        def tick() -> None:
            claim.tick()
            self._tick_without_trials()
            if self._signals.received:
                raise KeyboardInterrupt

        engine: Literal["local", "ray"] = "local" if in_process else "ray"
        record_first_rung(self._experiment, self._journal, self._run, engine, tick)

    def _loop(self, backend: Backend) -> Loop:
        self._journal.sync()
        replay = Replay(self._state, read_events(self._run))
        controller = Controller(self._experiment, self._state, replay, backend.sizing)
        if controller.is_searching:
            backend.open_scheduler(replay)
        return Loop(controller, backend, self._journal, self._tick)

    def _tick(self) -> list[Event]:
        self._baselines.tick()
        self._tick_job()
        events: list[Event] = [*self._stop_requests.poll()]
        if self._signals.received:
            events.insert(0, Interrupted())
        return events

    def _tick_without_trials(self) -> None:
        self._tick_job()
        self._stop_requests.poll()

    def _record_winner(self) -> TrialState | None:
        """Choose the winner and put its files in `best/`, even if the job has been interrupted."""
        state, journal, planner = self._state, self._journal, self._planner
        winner = planner.choose_winner()
        if not winner or (self._runner.has_data and best.is_being_replayed(winner, self._run)):
            return None
        best.fill_best(winner, self._run, journal)
        if state.kind == "sweep":
            write_winner(planner.experiment_for(winner), self._run)
        journal.record("won", trial=winner.key)
        if not planner.outstanding():
            self._warn_about(winner)
        return winner

    def _warn_about(self, winner: TrialState) -> None:
        """Tell the user what makes the result of a finished search doubtful."""
        state, journal, planner = self._state, self._journal, self._planner
        if state.kind == "sweep" and winner.status == "stopped" and not self._runner.has_data:
            journal.notice(
                f"Trial {winner.key} has won although it was stopped, so best/ lacks what your "
                "code saves at its end. Train winner.yaml to run it whole."
            )
        if state.kind == "sweep" and "params.seed" in planner.space:
            journal.notice(
                "Warning: params.seed is swept, so the winner is the luckiest run. sweep.seeds "
                "trains each configuration on several seeds, and ranks by the mean."
            )
        for key in keys_that_changed_no_score(state):
            journal.notice(
                f"Warning: {key} is swept, but trials that differ in it have the very same "
                "scores. See whether the code uses it."
            )

    def _untested(self, winner: TrialState) -> list[str]:
        """Return the runs that have yet to be scored on the test split, the winner first."""
        if not self._runner.has_data or self._planner.outstanding():
            return []
        keys = []
        for run in [winner, *self._planner.runs_to_test(winner)]:
            if run.key in self._state.tested:
                continue
            model = layout.trial_folder(self._run, self._state.kind, run.key) / layout.BEST
            if run is winner or whole_description(model):
                keys.append(run.key)
            else:
                self._journal.notice(f"Trial {run.key} is not tested: {model} is damaged or gone.")
        return keys

    @contextlib.contextmanager
    def _backend(self, address: str | None, in_process: bool) -> Iterator[Backend]:
        job = JobContext(
            self._experiment, self._run, self._journal, self._planner, self._baselines.offer
        )
        if in_process:
            with contextlib.closing(LocalBackend(job)) as local:
                yield local
            return
        with self._connected(address) as connection:
            from orchestrator.control.ray_backend import RayBackend

            with contextlib.closing(RayBackend(job, connection)) as on_ray:
                yield on_ray

    @contextlib.contextmanager
    def _connected(self, address: str | None) -> Iterator["Connection"]:
        from orchestrator.cluster.connect import connect_job
        from orchestrator.cluster.worker_variables import TRAIN_VARIABLES

        def say(text: str) -> None:
            self._journal.record("notice", text=text)

        with environment.variables(**TRAIN_VARIABLES), contextlib.ExitStack() as stack:
            try:
                connecting = connect_job(address, say, self._import_backend)
                connection = stack.enter_context(connecting)
            except SystemExit:
                self._signals.received = signal.SIGTERM  # Ray's own handler had it
                raise KeyboardInterrupt from None
            finally:
                self._signals.claim()
            yield connection

    def _import_backend(self) -> None:
        """Import before joining, when another node on this machine may unpack the job anew."""
        modules = [
            "orchestrator.control.ray_backend",
            "orchestrator.cluster.process_group",
            "ray.train.torch",
        ]
        if self._state.kind == "sweep":
            modules.append("orchestrator.search.tune.tuner")
        for module in modules:
            importlib.import_module(module)


def verdict(state: JobState) -> OrchestratorError | None:
    """Return why a job whose trials have had their turn is not finished, or None if it is."""
    trials = list(state.trials.values())
    if waiting := [trial for trial in trials if trial.status not in ENDED]:
        return RunError(f"{len(waiting)} of the trials stopped at a checkpoint before their end.")
    if state.winner:
        return None
    errors = list(dict.fromkeys(trial.error for trial in trials if trial.error))
    is_bad_input = bool(trials) and all(trial.cause == "input" for trial in trials)
    kind = InputError if is_bad_input else RunError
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
