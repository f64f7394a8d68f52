"""What is known of a job: the journal's events, folded."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config import lossless, variables
from orchestrator.runs.trial_state import TrialState, trial_key

Event = dict[str, Any]

ENDED = ("completed", "stopped", "diverged", "failed")
LIVE = ("waiting", "running")
"""The statuses of a job that a process drives."""
_SET_BY_OPENING = (
    "settings",
    "folder",
    "planned",
    "status",
    "error",
    "tracking_uri",
    "confirmation",
    "winner",
    "check_digits",
    "owner",
    "priority",
    "further_starts",
    "inherited",
)
"""A refused resume puts these fields back as they were."""
_RESULTS = (
    "trials",
    "searched",
    "unfinished",
    "data",
    "notices",
    "seconds",
    "_exhausted",
    "confirmation",
    "winner",
    "best_copy",
    "tested",
    "own_metrics",
    "baselines",
    "mlflow_run_id",
    "several_fits",
    "generation",
    "grace",
)
"""A job that starts over resets these fields."""


@dataclass(frozen=True)
class BestCopy:
    """What was last copied to `best/`."""

    trial: str
    attempts: int
    """How many attempts the trial had had when it was copied."""
    files: Mapping[str, str]
    """The checksum of each copied file. Journals of formats 1 and 2 list none."""

    def is_of(self, trial: TrialState) -> bool:
        """Return whether the copy is of this trial, and the trial has not run since."""
        return (self.trial, self.attempts) == (trial.key, trial.attempts)


def costs_of(metrics: Mapping[str, float], objectives: Mapping[str, str]) -> tuple[float, ...]:
    """Return a cost for each objective: less is better, and a missing score is infinite."""
    costs = []
    for name, mode in objectives.items():
        value = metrics.get(name, math.nan)
        if not math.isfinite(value):
            costs.append(math.inf)
        else:
            costs.append(value if mode == "min" else -value)
    return tuple(costs)


def dominates(costs: Sequence[float], others: Sequence[float]) -> bool:
    return costs != others and all(a <= b for a, b in zip(costs, others, strict=True))


def repeat_seed(seed: int, repeat: int) -> int:
    return (seed + repeat) % 2**32


@dataclass
class JobState:
    id: str = ""
    """MLflow knows the job's runs by this id. A job that starts over gets a new one."""
    salt: str = ""
    """The salt of the hashes in `check_digits`."""
    format: int = 1
    """The journal format of the release that began the job."""
    name: str = "experiment"
    kind: str = "train"
    settings: dict[str, Any] = field(default_factory=dict)
    written_choices: dict[str, list[Any]] = field(default_factory=dict)
    provenance: dict[str, str] = field(default_factory=dict)
    metric: str = "val/loss"
    mode: str = "min"
    objectives: dict[str, str] = field(default_factory=lambda: {"val/loss": "min"})
    """`metric` and any others, each with its mode."""
    first_draws: list[dict[str, float]] = field(default_factory=list)
    inherited: list[Event] = field(default_factory=list)
    """`sweep.start_from` gives `first_draws` to try first, and these trials of earlier sweeps."""
    further_starts: list[Event] = field(default_factory=list)
    """What resumes have added to try: each a `draw`, the number of its `trial` unless an earlier
    trial had it, and the index of its `entry` in `SweepConfig.given` if it has one."""
    planned: int = 0
    grace: int | None = None
    """What the job has chosen for `sweep.asha.grace: auto`."""
    status: str = "running"
    reason: str | None = None
    """Why the job is `waiting`."""
    is_queued: bool = False
    """Whether the job is `waiting` for room on the cluster, and not just starting."""
    owner: str | None = None
    """Who last started or resumed the job. Formats 1 and 2 do not say."""
    priority: int = 0
    slots: int = 0
    """How many slots the job holds."""
    error: str | None = None
    began: float = 0.0
    """When the job was first started."""
    updated: float = 0.0
    seconds: float = 0.0
    """The time spent running, over all resumes. Waiting for room on the cluster is left out."""
    trials: dict[str, TrialState] = field(default_factory=dict)
    searched: list[TrialState] = field(default_factory=list)
    """The trials without their repeats on further seeds."""
    unfinished: dict[str, TrialState] = field(default_factory=dict)
    """The trials that have not ended, kept apart so that planning stays fast as a sweep grows."""
    data: dict[str, Event] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    generation: int = 0
    """How many generations a population has behind it."""
    several_fits: bool = False
    """Whether the code has folds or stages, so that a stopped trial has only part of a score."""
    confirmation: Event | None = None
    winner: str | None = None
    best_copy: BestCopy | None = None
    tested: dict[str, dict[str, float]] = field(default_factory=dict)
    own_metrics: dict[str, list[str] | None] = field(default_factory=dict)
    """The metrics that each tested trial's model defines in its own way, if they are known."""
    baselines: dict[str, Event] = field(default_factory=dict)
    tracking_uri: str | None = None
    mlflow_run_id: str | None = None
    folder: str = ""
    """Where the job was when it was last opened."""
    python_arguments: dict[str, str | None] = field(default_factory=dict)
    """The model's arguments that were Python objects, each with its reference if it has one."""
    code_digests: dict[str, str] = field(default_factory=dict)
    """A digest, by setting, of the user's functions and classes that `code/` has no copy of."""
    values: dict[str, Any] = field(default_factory=dict)
    """The values of the `${env:NAME}` that are numbers or fixed words, as `settings` has them."""
    check_digits: dict[str, str] = field(default_factory=dict)
    """A short hash of each other variable, unless its name says that it is a secret."""
    damage: list[str] = field(default_factory=list)
    """What the journal has lost, in words."""
    has_worked: bool = True
    """Whether a trial has been given to a slot since the job was last opened."""
    _before_opening: Event = field(default_factory=dict)
    _exhausted: int = 0
    """How many trials had been planned when a searcher or a scheduler ended the search."""

    @property
    def is_live(self) -> bool:
        return self.status in LIVE

    @property
    def runs_program(self) -> bool:
        """Whether the trials are code that trains by itself."""
        return self.settings.get("run") is not None

    @property
    def folds(self) -> int | None:
        folds: int | None = (self.settings.get("data") or {}).get("folds")
        return folds

    @property
    def seeds(self) -> int:
        """The number of seeds on which each configuration is trained."""
        return int(self._sweep.get("seeds", 1))

    @property
    def variants(self) -> dict[str, dict[str, Any]]:
        return self._sweep.get("variants") or {}

    @property
    def compares_means(self) -> bool:
        """Whether the job is a sweep with `seeds` or `variants`."""
        return self.seeds > 1 or bool(self.variants)

    @property
    def _sweep(self) -> dict[str, Any]:
        return self.settings.get("sweep", {}) if self.kind == "sweep" else {}

    def runs_of(self, first: TrialState) -> list[TrialState]:
        """Return the runs whose mean is a configuration's score.

        After `confirm` these are the fresh seeds alone: the first run was picked for its luck.
        """
        repeats: list[TrialState] = []
        while repeat := self.trials.get(trial_key(first.number, len(repeats) + 1)):
            repeats.append(repeat)
        return repeats if repeats and self.seeds == 1 else [first, *repeats]

    def mean_metrics(self, first: TrialState) -> dict[str, float]:
        """Return what ranks a searched trial: with `seeds`, the means of its completed runs."""
        completed = self._completed_runs(first) if self.seeds > 1 else []
        if not completed:
            return first.metrics
        names = [
            name for name in completed[0].metrics if all(name in run.metrics for run in completed)
        ]
        return {name: statistics.mean(run.metrics[name] for run in completed) for name in names}

    def _completed_runs(self, first: TrialState) -> list[TrialState]:
        runs = self.runs_of(first) if self.seeds > 1 else [first]
        return [r for r in runs if r.status == "completed" and r.score(self.metric) is not None]

    def _missing_runs(self, first: TrialState) -> int:
        """Count the seeds without a score. A mean of survivors flatters, so it ranks lower."""
        if not (self.variants or (self.seeds > 1 and len(self.trials) > len(self.searched))):
            return 0
        return self.seeds - len(self._completed_runs(first))

    def costs(self, metrics: Mapping[str, float]) -> tuple[float, ...]:
        return costs_of(metrics, self.objectives)

    def ranked(self) -> list[TrialState]:
        """Return the searched trials that have a score, best first. The earlier wins a tie."""
        scored = [t for t in self.searched if t.score(self.metric) is not None]
        return sorted(scored, key=self._rank)

    def _rank(self, trial: TrialState) -> tuple[bool, int, tuple[float, ...]]:
        costs = self.costs(self.mean_metrics(trial))
        return self._lacks_folds(trial), self._missing_runs(trial), costs

    def contenders(self) -> list[TrialState]:
        """Return the ranked trials that can win, which leaves out those that lack a fold."""
        return [trial for trial in self.ranked() if not self._lacks_folds(trial)]

    def _lacks_folds(self, trial: TrialState) -> bool:
        has_parts = bool(self.folds) or self.several_fits
        return has_parts and self.kind == "sweep" and trial.status != "completed"

    def pareto(self) -> list[TrialState]:
        """Return the contenders that no other beats in one objective and equals in the rest."""
        front: list[tuple[TrialState, tuple[float, ...]]] = []
        for trial in self.contenders():  # in an order in which none dominates an earlier one
            if front and self._missing_runs(trial) > self._missing_runs(front[0][0]):
                break
            own = self.costs(self.mean_metrics(trial))
            if not any(dominates(other, own) for _, other in front):
                front.append((trial, own))
        return [trial for trial, _ in front]

    @property
    def best(self) -> TrialState | None:
        """The winner, which may be a run on a fresh seed; until there is one, the leader."""
        return self.trials[self.winner] if self.winner else next(iter(self.contenders()), None)

    def deserves_retry(self, trial: TrialState) -> bool:
        """Return whether a resume retries a trial: after a machine's fault, or a failed job."""
        return trial.status == "failed" and (trial.cause == "machine" or self.status == "failed")

    @property
    def can_go_on(self) -> bool:
        """Whether a resume could come to another end. A run that diverged would do so again."""
        trials = self.trials.values()
        return len(self.searched) < self.planned or any(t.status != "diverged" for t in trials)

    def apply(self, event: Event) -> None:
        handler: Callable[[Event], None] = getattr(self, f"_on_{event['event']}")
        if event["event"] not in ("job", "opened", "mlflow", "damaged") and not self.is_queued:
            self.seconds += max(0.0, event["time"] - self.updated)
        if event["event"] not in ("mlflow", "damaged"):
            self.updated = event["time"]
        handler(event)

    def abandon(self, status: str) -> None:
        """Give the job this status, with no slot held and no trial running."""
        self.status, self.slots = status, 0
        self.reason, self.is_queued = None, False
        for trial in self.unfinished.values():
            trial.status = "pending"

    def _on_job(self, event: Event) -> None:
        self.id, self.kind, self.began = event["id"], event["kind"], event["time"]
        self.format, self.salt = event["format"], event["id"]
        self.code_digests = event["code_digests"]
        self.metric, self.mode = event["metric"], event["mode"]
        self.objectives = dict(event["objectives"])
        # Only a sweep with `start_from` has these.
        self.first_draws, self.inherited = event.get("first_draws", []), event.get("inherited", [])
        self.written_choices, self.provenance = event["written_choices"], event["provenance"]
        self.python_arguments = event["python_arguments"]

    def _on_opened(self, event: Event) -> None:
        self._before_opening = {name: getattr(self, name) for name in _SET_BY_OPENING}
        self.has_worked = False
        self.abandon("running")
        self.settings = variables.fill(lossless.unpack(event["settings"]), event["values"])
        self.name = event["name"]
        self.owner, self.priority = event.get("owner"), event.get("priority", 0)
        self.values |= event["values"]
        self.folder, self.check_digits = event["folder"], event["check_digits"]
        self.further_starts = self.further_starts + event.get("further_starts", [])
        self.inherited = self.inherited + event.get("inherited", [])
        self.planned, self.error = event["planned"], None
        if self.planned <= self._exhausted:
            self.planned = len(self.searched)
        self.tracking_uri, self.confirmation, self.winner = event["tracking_uri"], None, None
        for trial in self.trials.values():
            trial.losses = 0

    def _on_refused(self, event: Event) -> None:
        """A resume was refused before it did anything, and the job is as it was."""
        if not self.has_worked:
            for name, value in self._before_opening.items():
                setattr(self, name, value)
        self.abandon("interrupted" if self.is_live else self.status)
        for trial in [trial for trial in self.unfinished.values() if trial._reopened_from]:
            trial.status, trial._reopened_from = str(trial._reopened_from), None
            del self.unfinished[trial.key]

    def _on_restarted(self, event: Event) -> None:
        """The code was edited, and nothing that the earlier code did counts."""
        fresh = JobState()
        for name in _RESULTS:
            setattr(self, name, getattr(fresh, name))
        self.id, self.code_digests, self.began = event["id"], event["code_digests"], event["time"]
        self.planned = event["planned"]
        self.has_worked = True

    def _on_waiting(self, event: Event) -> None:
        self.status, self.reason, self.is_queued = "waiting", event["reason"], event["queued"]

    def _on_slots(self, event: Event) -> None:
        self.slots = event["count"]
        if self.slots:
            self.status, self.reason, self.is_queued = "running", None, False

    def _on_data(self, event: Event) -> None:
        self.data[event["fingerprint"]] = event

    def _on_damaged(self, event: Event) -> None:
        self.damage.append(event["text"])

    def _on_notice(self, event: Event) -> None:
        self.notices.append(event["text"])

    def _on_trial(self, event: Event) -> None:
        trial = TrialState(
            number=event["number"],
            repeat=event["repeat"],
            draw=event["draw"],
            params=event["params"],
            created=event["time"],
            variant=event.get("variant"),
        )
        self.trials[trial.key] = self.unfinished[trial.key] = trial
        if not trial.repeat:
            self.searched.append(trial)

    def _on_first_rung(self, event: Event) -> None:
        self.grace = event["grace"]

    def _on_exhausted(self, event: Event) -> None:
        """The searcher has nothing more to suggest."""
        self._exhausted = max(self._exhausted, self.planned)
        self.planned = len(self.searched)

    def _on_drawing_ended(self, event: Event) -> None:
        """The time budget leaves no room for more trials, until a resume has a larger one."""
        self.planned = len(self.searched)

    def _on_promoted(self, event: Event) -> None:
        trial = self.unfinished[event["trial"]] = self.trials[event["trial"]]
        trial.promoted_at = max(trial.verdicts, default=None)
        if trial.status in ENDED:
            trial.status, trial.ended = "pending", None
        if event["retrains"]:
            trial.steps, trial.checkpointed = 0, False

    def _on_generation(self, event: Event) -> None:
        self.generation += 1
        for copy in event["copies"]:
            member, donor = self.trials[copy["trial"]], self.trials[copy["donor"]]
            member.go_on_from(donor, self.generation, copy["draw"], copy["params"])
            self.unfinished[member.key] = member

    def _on_leased(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        trial.count_time(event["time"])
        trial.status, trial.reason, trial.error, trial.ended = "running", None, None, None
        trial.checkpointed, trial._reopened_from = False, None
        trial.attempts += 1
        self.tested.pop(trial.key, None)
        self.has_worked = True

    def _on_started(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        trial.steps, trial.total_steps = event["step"], event["total_steps"]

    def _on_logged(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        trial.count_time(event["time"])
        trial.add_points(event["metrics"], event["step"], event["time"])
        trial.last_reported |= event["metrics"]

    def _on_validated(self, event: Event) -> None:
        self._on_logged(event)
        trial = self.trials[event["trial"]]
        trial.verdicts[event["step"]] = event["proceed"]
        if event["best"]:
            trial.best_step = event["step"]
        if event["best"] or trial.best_step is None:
            trial.metrics = event["metrics"]

    def _on_artifact(self, event: Event) -> None:
        self.trials[event["trial"]].artifacts.append(event["name"])

    def _on_stop_requested(self, event: Event) -> None:
        self.trials[event["trial"]].stop_requested = True

    def _on_paused(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        trial.count_time(event["time"])
        trial.status, trial.reason = "pending", event["reason"]
        trial.losses += event["lost"]
        trial.checkpointed = "steps" in event
        if trial.checkpointed:
            trial.steps = event["steps"]

    def _on_ended(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        trial.count_time(event["time"])
        trial.status, trial.ended, trial.reason = event["status"], event["time"], event["reason"]
        trial.steps, trial.best_step = event["steps"], event["best_step"]
        trial.metrics = event["metrics"] or trial.metrics
        if trial.status == "completed" and event.get("fits", 1) > 1:
            self.several_fits = True
        self.unfinished.pop(trial.key, None)

    def _on_failed(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        trial.count_time(event["time"])
        trial.status, trial.ended = "failed", event["time"]
        trial.error, trial.cause = event["error"], event["cause"]
        self.unfinished.pop(trial.key, None)

    def _on_reopened(self, event: Event) -> None:
        trial = self.unfinished[event["trial"]] = self.trials[event["trial"]]
        trial.status, trial._reopened_from = "pending", trial.status

    def _on_confirmed(self, event: Event) -> None:
        self.confirmation = event["confirmation"]

    def _on_copied(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        self.best_copy = BestCopy(trial.key, trial.attempts, dict(event["files"]))

    def _on_won(self, event: Event) -> None:
        self.winner = event["trial"]

    def _on_tested(self, event: Event) -> None:
        trial = self.trials[event["trial"]]
        self.tested[trial.key] = event["metrics"]
        self.own_metrics[trial.key] = event["own_metrics"]
        trial.add_points(event["metrics"], trial.best_step or 0, event["time"])

    def _on_compared(self, event: Event) -> None:
        self.trials[event["trial"]].baselines = event["baselines"]

    def _on_baselines(self, event: Event) -> None:
        self.baselines[event["baselines"]] = event

    def _on_mlflow(self, event: Event) -> None:
        if event["trial"] is not None:
            self.trials[event["trial"]].mlflow_run_id = event["run_id"]
        if event["trial"] is None or self.kind == "train":
            self.mlflow_run_id = event["run_id"]

    def _on_closed(self, event: Event) -> None:
        self.abandon(event["status"])
        self.error = event["error"]
