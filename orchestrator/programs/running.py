"""One attempt at a trial whose code trains by itself."""

import contextlib
import copy
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.config import lossless
from orchestrator.config.program import is_script, kind_of, words_of
from orchestrator.config.references import source_file
from orchestrator.errors import OrchestratorError
from orchestrator.failure import Failure
from orchestrator.programs import function
from orchestrator.programs.child import ProcessFailed, run_child
from orchestrator.programs.command_line import command_line, with_interpreter, with_trial
from orchestrator.programs.contract import Program, Supervisor
from orchestrator.programs.listener import Listener
from orchestrator.programs.output import Output
from orchestrator.programs.reports import Reports
from orchestrator.programs.workspace import Workspace
from orchestrator.runs.logfile import lasting_stream
from orchestrator.training.contract import Outcome
from orchestrator.usercode.resolving import resolve


def run_program(program: Program, supervisor: Supervisor) -> Outcome:
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(Workspace.of(program.folder, supervisor.rank))
        params = {
            k: copy.deepcopy(v) if lossless.is_plain(v) else v for k, v in program.params.items()
        }
        program = replace(program, params=with_trial(params, workspace.files, program.seed))
        shown = stack.enter_context(lasting_stream(sys.stdout)) if supervisor.echoes else None
        echo = partial(print, end="", file=shown, flush=True) if shown else None
        output = Output(workspace.log, {} if supervisor.rank else program.patterns, echo)
        reports = Reports(program, supervisor, kept_files=any(workspace.files.iterdir()))
        try:
            _run(Listener(program, supervisor, workspace, reports, output))
        except OrchestratorError:
            raise
        except (Exception, SystemExit) as error:
            failure = Failure(str(error)) if isinstance(error, ProcessFailed) else Failure.of(error)
            if failure.cause == "code" and not shown:
                failure = replace(failure, frames=output.tail + failure.frames)
            vars(error)["failure"] = failure
            raise
        reports.finish()
        return reports.outcome()


def directory_for(run: object, workdir: str | None) -> str:
    """On a node that lacks `workdir`, the folder of the code."""
    file = source_file(run) or next((Path(w) for w in words_of(run) if is_script(w)), None)
    places = (workdir and Path(workdir), file and file.parent, Path.cwd())
    return str(next(place for place in places if place and place.is_dir()))


def _run(listener: Listener) -> None:
    program, kind = listener.program, kind_of(listener.program.run)
    directory = directory_for(program.run, program.workdir)
    if program.workdir and Path(program.workdir) != Path(directory):
        listener.supervisor.notice(
            f"There is no workdir {program.workdir}. The code runs beside its copy."
        )
    if kind == "function":
        with contextlib.chdir(directory):
            main = resolve(program.run, "run")
        function.call(partial(main, **program.params), directory, listener)
        return
    words = command_line(program.run, program.params, listener.workspace.files, program.seed)
    if kind == "script" and listener.supervisor.echoes:
        function.call(function.script_as_function(words), directory, listener)
    else:
        script = kind == "script"
        run_child(words if script else with_interpreter(words), script, directory, listener)
