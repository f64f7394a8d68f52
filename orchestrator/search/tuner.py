"""A sweep's `Tuner`. The journal is the only record, so each process starts a new one."""

import contextlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ray import tune
from ray.exceptions import RayError

from orchestrator import environment
from orchestrator.errors import RunError
from orchestrator.runs.journal import read_events
from orchestrator.runs.state import Event
from orchestrator.search.callbacks import Callbacks
from orchestrator.search.components import Components
from orchestrator.search.planner import Planner
from orchestrator.search.queue import TrialQueue
from orchestrator.search.relay import Relay
from orchestrator.search.replay import Replay, Result
from orchestrator.search.schedulers import JournalScheduler
from orchestrator.search.searchers import JournalSearcher, UserSearcher
from orchestrator.search.trials import Send, TuneTrials
from orchestrator.storage import Folder

_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # Tune's own snapshots are never read
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the searcher knows how many there is room for
    "TUNE_RESULT_BUFFER_LENGTH": "1",  # a worker waits for each verdict
}


def adapters(
    planner: Planner, components: Components, queue: TrialQueue, past: Iterable[Event], send: Send
) -> tuple[JournalSearcher, JournalScheduler, TuneTrials]:
    own, replay = planner.schedules_itself, Replay(planner.state, past)
    trials = TuneTrials(queue, send, looks_ahead=not own and planner.can_pause)
    scheduler = JournalScheduler(planner, trials, components.scheduler, replay, own)
    if components.searcher:
        return UserSearcher(planner, trials, components.searcher, replay), scheduler, trials
    return JournalSearcher(planner, trials), scheduler, trials


@contextlib.contextmanager
def tuning(
    planner: Planner,
    components: Components,
    queue: TrialQueue,
    run: Folder,
    mailbox: Any,
    relay_resources: Mapping[str, float],
) -> Iterator[Future[Any]]:
    """Runs the Tuner in a thread, where it feeds `queue` and leaves the signals alone."""

    def send(trial_id: str, results: Sequence[Result]) -> None:
        mailbox.put.remote([(trial_id, result) for result in results])

    searcher, scheduler, trials = adapters(planner, components, queue, read_events(run), send)
    relay = tune.with_parameters(Relay, mailbox=mailbox)
    with (
        environment.variables(**_TUNE_VARIABLES),
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(1, "tuner") as thread,
    ):
        tuner = tune.Tuner(
            tune.with_resources(relay, tune.PlacementGroupFactory([dict(relay_resources)])),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=trials,
                trial_dirname_creator=trials,
            ),
            run_config=tune.RunConfig(
                name=f"sweep-{planner.state.id[:8]}",
                storage_path=scratch,
                callbacks=[Callbacks(components.callbacks, trials, run)],
                # A trial's own failure is no error of its relay, and others end the job.
                failure_config=tune.FailureConfig(fail_fast="raise"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        queue.judge = trials
        try:
            yield thread.submit(_fit, tuner, planner, trials)
        finally:
            trials.close()
            queue.judge = None


def _fit(tuner: tune.Tuner, planner: Planner, trials: TuneTrials) -> None:
    try:
        # At its end Tune warns of each trial that has no log files.
        with environment.log_level("ray.tune.analysis.experiment_analysis", logging.ERROR):
            tuner.fit()
    except RayError as error:
        raise RunError(f"A process of Ray Tune was lost. Resume the job. {error}") from None
    with trials.queue.changed:
        if trials.open and not trials.closing:  # a scheduler has ended the whole search
            planner.end_search()
            for trial in [t for t in planner.state.unfinished.values() if not t.repeat]:
                trials.queue.stop(trial)
