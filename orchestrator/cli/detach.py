"""The option `--detach`."""

import json
import shlex
import sys
from typing import Annotated

import typer

from orchestrator.redact import redact
from orchestrator.runs.journal import current_state
from orchestrator.runs.result import result_of

Detach = Annotated[
    bool,
    typer.Option("--detach", help="Check the job, start it in the background, print its folder."),
]


def go_to_background(context: typer.Context, as_json: bool) -> None:
    """Returns only in the background process, which then runs the job."""
    from orchestrator.jobs import detaching

    if detaching.is_the_background_process():
        return
    job = detaching.start(context.obj)
    if not job.run:
        print(job.out, end="")
        print(job.err, end="", file=sys.stderr)
        raise typer.Exit(job.exit_code)
    # Its notices and warnings so far. Under --json they are all in `err`.
    print(job.err if as_json else job.err + job.out, end="", file=sys.stderr)
    folder = redact(str(job.run))
    if as_json:
        print(json.dumps(result_of(current_state(job.run), job.run).to_dict(), indent=2))
    else:
        print(folder)
    follow = f"orchestrator logs {shlex.quote(folder)} --follow"
    print(f"The job runs in the background. Follow it with: {follow}", file=sys.stderr)
    raise typer.Exit
