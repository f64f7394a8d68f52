"""Taking a population through its generations, all members in step."""

from orchestrator.config.experiment import Experiment
from orchestrator.control.lifecycle import Lifecycle
from orchestrator.control.trials import Phase, Trial, Trials
from orchestrator.runs.recorder import Recorder
from orchestrator.search.pbt import Pbt, keys_that_copies_ignore
from orchestrator.search.planner import Planner


class Population:
    """The part of the controller that runs PBT. It does nothing in other sweeps."""

    def __init__(
        self,
        experiment: Experiment,
        trials: Trials,
        lifecycle: Lifecycle,
        planner: Planner,
        log: Recorder,
    ) -> None:
        self._trials, self._lifecycle, self._planner = trials, lifecycle, planner
        self._log, self._state = log, log.state
        self._is_program = bool(experiment.run)
        self._pbt = Pbt.of(experiment, log.state)

    @property
    def exists(self) -> bool:
        return self._pbt is not None

    def pauses(self, trial: Trial, step: int) -> bool:
        return self._pbt is not None and self._pbt.ends_generation(trial.record, step)

    def advance(self) -> None:
        if not self._pbt:
            return
        for trial in self._trials.within(Phase.REPLAYING):  # The job's state is all that PBT knows.
            trial.verdict = "pause"
            self._lifecycle.route(trial)
        if self._planner.out_of_time():
            return
        self._wake(self._pbt)
        while self._trials.count(Phase.PAUSED) and self._all_wait():
            self._warn_of_ignored_keys()
            self._end_generation(self._pbt, self._trials.within(Phase.PAUSED))
            self._wake(self._pbt)

    def _wake(self, pbt: Pbt) -> None:
        """Resume the members that have not finished this generation.

        That includes one on our loop that was lost before it wrote its checkpoint.
        """
        for trial in self._trials.within(Phase.PAUSED):
            is_done = pbt.has_done_generation(trial.record)
            if is_done and (self._is_program or trial.record.is_checkpoint_current):
                continue
            trial.verdict = "continue"
            self._lifecycle.route(trial)
            if is_done:  # It may find the checkpoint whole, and then leaves without a validation.
                trial.verdict = "pause"

    def _all_wait(self) -> bool:
        waiting = self._trials.count(Phase.PAUSED, Phase.HELD)
        return waiting == len(self._trials) and not self._planner.remaining_trials()

    def _end_generation(self, pbt: Pbt, paused: list[Trial]) -> None:
        members = [trial.record for trial in paused if trial.record.is_checkpoint_current]
        replacements = pbt.replacements(members)
        copies = [
            {
                "trial": member.key,
                "donor": donor.key,
                "draw": draw,
                "params": self._planner.params_of(draw),
            }
            for member, donor, draw in replacements
        ]
        self._log.record("generation", copies=copies)
        for member, donor, _ in replacements:
            if not self._trials.get(member.key):
                self._log.notice(f"Trial {member.key} has diverged, and goes on from {donor.key}.")
                self._trials.add(Trial(member))

    def on_search_closed(self) -> None:
        self._warn_of_ignored_keys()
        has_completed = any(member.status == "completed" for member in self._state.searched)
        if self._pbt and has_completed and not self._state.generation:
            self._log.notice(
                "Warning: the members came to their end within one generation, so pbt changed "
                "nothing. Lower sweep.scheduler.every, or validate more often."
            )

    def _warn_of_ignored_keys(self) -> None:
        if not self._pbt or not self._is_program:
            return
        if keys := keys_that_copies_ignore(self._state):
            self._log.notice(
                "Warning: members that go on from another's checkpoint with another "
                f"{' and '.join(keys)} get the very same scores. Loading an optimizer or a "
                "schedule brings back its old values: have your code set the new ones afterwards."
            )
