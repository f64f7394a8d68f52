"""What a trial runs: our loop, a function, or a script. Importing this loads no torch."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from orchestrator.config.experiment import Experiment
from orchestrator.config.program import kind_of
from orchestrator.config.references import source_file
from orchestrator.config.resolved import best_validation_by, objectives_of, ranking_of
from orchestrator.errors import InputError
from orchestrator.failure import Failure
from orchestrator.programs.checks import check_program
from orchestrator.programs.contract import Program, Supervisor
from orchestrator.programs.invocation import Arguments
from orchestrator.programs.placement import entered, place, place_for_a_look
from orchestrator.programs.ranks import places_hidden
from orchestrator.programs.running import run_program
from orchestrator.runs import layout
from orchestrator.runs.logfile import keeping_prints
from orchestrator.storage import Folder
from orchestrator.training.contract import Outcome, TrialData
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import locate_code
from orchestrator.worker.checks import Scope, check_loop, users_code
from orchestrator.worker.protocol import Earlier, Tested, TrialRequest


class Runner(Protocol):
    can_pause: bool
    """Whether a trial leaves with a checkpoint when it is told to, and goes on from that."""
    notices_hung_ranks: bool
    """Whether a trial's ranks find out in a collective that one of them hangs."""
    has_data: bool
    """Whether we prepare the data, and so also test the winner and fit baselines."""
    own_process: bool
    """The user's code runs in a process of its own, which cannot change the worker."""

    def check(self, experiment: Experiment, scope: Scope) -> None:
        """Refuse what can be found wrong before a job starts."""

    def import_code(self, experiment: Experiment, run: Folder) -> None:
        """Import all the user's code that a trial will use in this process."""

    def run(self, request: TrialRequest, data: TrialData | None, observer: Supervisor) -> Outcome:
        """Run one attempt at a trial, on one rank."""

    def finish(self, request: TrialRequest, data: TrialData | None, observer: Supervisor) -> Tested:
        """Do what is left to do for the winner, on one rank."""


def runner_for(experiment: Experiment) -> Runner:
    if not experiment.run:
        return LoopRunner()
    own_process = kind_of(experiment.run) != "function"
    return ProgramRunner(own_process=own_process, can_pause=experiment.resumable)


def _import_references(experiment: Experiment) -> None:
    for key, named in experiment._references():
        resolve(named, key)


class LoopRunner:
    can_pause = True
    notices_hung_ranks = True
    has_data = True
    own_process = False

    def check(self, experiment: Experiment, scope: Scope) -> None:
        check_loop(experiment, scope)

    def import_code(self, experiment: Experiment, run: Folder) -> None:
        _import_references(experiment)

    def run(self, request: TrialRequest, data: TrialData | None, observer: Supervisor) -> Outcome:
        from orchestrator.training.folds import cross_validate
        from orchestrator.training.loop import CHECKPOINT_SPACING, Trainer

        assert data is not None
        experiment, folder, run = request.experiment, request.folder, request.run
        with contextlib.ExitStack() as stack:
            if folder != run:  # What a single run prints is in the job's log.
                stack.enter_context(keeping_prints(folder, layout.output_log(observer.rank)))
            if data.other_folds:
                return cross_validate(experiment, data, folder, observer, run, CHECKPOINT_SPACING)
            trainer = Trainer(experiment, data, folder, observer, run, CHECKPOINT_SPACING)
            return trainer.run(request.membership)

    def finish(self, request: TrialRequest, data: TrialData | None, observer: Supervisor) -> Tested:
        from orchestrator.baselines.own_metrics import own_metrics
        from orchestrator.inference import ensemble
        from orchestrator.inference.sample_outputs import save_sample_outputs
        from orchestrator.training.saved_model import score_test
        from orchestrator.training.sensitivity import keys_without_effect, no_effect_notice
        from orchestrator.usercode.isolation import NeedsFreshProcess

        assert data is not None
        experiment, folder = request.experiment, request.folder
        try:
            idle = keys_without_effect(experiment, data, locate_code(request.rivals, request.run))
        except Exception as error:  # New workers then get the request, without this trial run.
            print(Failure.of(error), file=sys.stderr)
            raise NeedsFreshProcess from error
        for key in idle:
            observer.notice(no_effect_notice(key))
        score = ensemble.score_test if data.other_folds else score_test
        scores = score(experiment, data, folder)
        if not (observer.rank or data.other_folds):  # No row is new to the mean of the folds.
            try:
                save_sample_outputs(experiment, data, folder)
            except Exception as error:  # a picture for the report is not worth a failed job
                print(Failure.of(error), file=sys.stderr)
        try:
            return Tested(scores, own_metrics(experiment, data, folder))
        except Exception as error:  # nor is the comparison with baselines
            print(Failure.of(error), file=sys.stderr)
            return Tested(scores, None)


class ProgramRunner:
    """Runs code that trains by itself."""

    notices_hung_ranks = False
    has_data = False

    def __init__(self, own_process: bool, can_pause: bool) -> None:
        self.own_process = own_process
        self.can_pause = can_pause

    def check(self, experiment: Experiment, scope: Scope) -> None:
        if not scope.code:
            return
        if scope.new and experiment.workdir and not Path(experiment.workdir).is_dir():
            raise InputError(f"workdir: there is no folder {experiment.workdir}.")
        if scope.new and experiment.project and not Path(experiment.project).is_dir():
            raise InputError(f"project: there is no folder {experiment.project}.")
        directory = experiment.workdir or experiment.project
        if source_file(experiment.run) and not (self.own_process or experiment.workdir):
            directory = place_for_a_look(experiment).directory
        with users_code():
            for variant in scope.variants(experiment, "params"):
                check_program(variant.run, variant.params, directory)

    def import_code(self, experiment: Experiment, run: Folder) -> None:
        placement = place(experiment, run)
        if placement.own_copy:
            placement.own_copy.reset()  # A rank of a failed trial may have been slow to leave.
        with entered(placement), places_hidden(experiment.scaling.workers == 1):
            _import_references(placement.experiment)

    def run(self, request: TrialRequest, data: TrialData | None, observer: Supervisor) -> Outcome:
        program = program_of(request.experiment, request.folder, request.earlier, request.run)
        return run_program(replace(program, copied_at=request.membership.copied_at), observer)

    def finish(self, request: TrialRequest, data: TrialData | None, observer: Supervisor) -> Tested:
        return Tested({}, None)


def program_of(
    experiment: Experiment, folder: Folder, earlier: Earlier = (), run: Folder | None = None
) -> Program:
    """Without a `run` folder it runs in a copy of the project as that is now."""
    placement = place(experiment, run)
    experiment = placement.experiment
    objectives = objectives_of(experiment, "sweep")
    metric, mode = best_validation_by(objectives) or ranking_of(experiment, "sweep")
    return Program(
        run=experiment.run,
        params=experiment.params,
        patterns=experiment.metrics,
        placement=placement,
        arguments=Arguments.of(experiment),
        seed=experiment.seed,
        metric=metric,
        mode=mode,
        folder=folder,
        earlier=earlier,
        resumable=experiment.resumable,
        other_metrics=[name for name in objectives if name != metric],
    )
