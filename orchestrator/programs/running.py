"""One attempt at a trial whose code trains by itself."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.config import lossless
from orchestrator.config.program import kind_of
from orchestrator.errors import OrchestratorError
from orchestrator.failure import Failure, printable
from orchestrator.programs import function, ranks
from orchestrator.programs.child import ProcessFailed, run_child
from orchestrator.programs.command_line import with_interpreter, with_trial
from orchestrator.programs.contract import Program, Supervisor
from orchestrator.programs.invocation import Invocation, invocation
from orchestrator.programs.listener import Listener
from orchestrator.programs.output import Output
from orchestrator.programs.placement import entered
from orchestrator.programs.reports import Reports
from orchestrator.programs.workspace import Workspace
from orchestrator.runs.logfile import lasting_stream
from orchestrator.training.contract import Outcome
from orchestrator.usercode.project_files import as_original
from orchestrator.usercode.resolving import resolve


def run_program(program: Program, supervisor: Supervisor) -> Outcome:
    placement = program.placement
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(Workspace.of(program.folder, supervisor.rank, placement))
        directory = placement.directory
        if placement.own_copy:
            directory = stack.enter_context(ranks.common_directory(directory, supervisor))
        params = {
            k: copy.deepcopy(v) if lossless.is_plain(v) else v for k, v in program.params.items()
        }
        program = replace(program, params=with_trial(params, workspace.files, program.seed))
        console = stack.enter_context(lasting_stream(sys.stdout)) if supervisor.echoes else None
        echo = partial(print, end="", file=console, flush=True) if console else None
        output = Output(workspace.log, {} if supervisor.rank else program.patterns, echo)
        was_paused = workspace.was_paused and program.resumable
        if workspace.was_paused:
            workspace.mark_pause(False)
        reports = Reports(program, supervisor, workspace.has_earlier_files, was_paused)
        call = Invocation([], "")
        if kind_of(program.run) != "function":
            call = stack.enter_context(_invoked(program, workspace, directory, supervisor.rank))
        listener = Listener(program, supervisor, workspace, reports, output)
        try:
            _run(call.words, listener, directory)
        except OrchestratorError:
            raise
        except (Exception, SystemExit) as error:
            failure = Failure(str(error)) if isinstance(error, ProcessFailed) else Failure.of(error)
            if failure.cause == "code":
                tail = "" if console else output.tail
                failure = replace(failure, frames=as_original(call.shown + tail + failure.frames))
            vars(error)["failure"] = failure
            raise
        listener.finish()
        workspace.is_final = reports.ending not in ("interrupted", "paused")
        if reports.ending == "paused" and not supervisor.rank:
            workspace.mark_pause(True)
        return reports.outcome()


@contextlib.contextmanager
def _invoked(
    program: Program, workspace: Workspace, directory: str, rank: int
) -> Iterator[Invocation]:
    with invocation(
        program.run,
        program.params,
        program.arguments,
        directory=directory,
        files=workspace.files,
        seed=program.seed,
        record=None if rank else workspace.log.parent,
    ) as call:
        with workspace.log.open("a", encoding="utf-8") as log:
            log.write(printable(call.shown))
        yield call


def _run(words: list[str], listener: Listener, directory: str) -> None:
    program, supervisor = listener.program, listener.supervisor
    kind, workdir = kind_of(program.run), program.placement.experiment.workdir
    if workdir and Path(workdir) != Path(directory):
        supervisor.notice(f"There is no workdir {workdir}. The code runs beside its copy.")
    if kind == "function":
        _run_function(listener, directory)
    elif kind == "script" and supervisor.hosts_scripts:
        _run_script_here(words, listener, directory)
    else:
        script = kind == "script"
        run_child(words if script else with_interpreter(words), script, directory, listener)


def _run_function(listener: Listener, directory: str) -> None:
    program, distributed = listener.program, listener.supervisor.distributed
    with entered(program.placement), ranks.places_hidden(not distributed):
        main = resolve(program.run, "run")
        with function.group_of_one() if distributed else contextlib.nullcontext():
            function.call(partial(main, **program.params), directory, listener)


def _run_script_here(words: list[str], listener: Listener, directory: str) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(entered(listener.program.placement))
        if listener.supervisor.distributed:
            stack.enter_context(function.as_under_torchrun(listener.supervisor))
        function.call(function.script_as_function(words), directory, listener)
