"""The commands for jobs on a remote cluster."""

import enum
import json
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.arguments import Json, Overrides, Priority
from orchestrator.cli.jobs import run_job
from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.runs.result import Result

if TYPE_CHECKING:
    from orchestrator.jobs.submission.client import Jobs

_RESULT_MARK = "orchestrator-result: "
"""Begins the line of a job's log that carries its result back."""

Dashboard = Annotated[
    str, typer.Option("--address", metavar="URL", help="The dashboard, like http://127.0.0.1:8265.")
]
JobId = Annotated[str, typer.Argument(metavar="ID", help="As `submit` printed it.")]

job = typer.Typer(help="Follow or stop a submitted job.", no_args_is_help=True)


class Action(enum.StrEnum):
    train = "train"
    sweep = "sweep"
    resume = "resume"


def submit(
    action: Annotated[Action, typer.Argument(metavar="train|sweep|resume")],
    target: Annotated[str, typer.Argument(metavar="EXPERIMENT|DIR")],
    address: Dashboard,
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A URI, or a path that all nodes share.")
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Print the job's id and leave.")
    ] = False,
    pip: Annotated[
        list[str] | None,
        typer.Option(metavar="REQUIREMENT", help="Or a wheel, or a .txt file of them."),
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For the job's processes.")
    ] = None,
    shared: Annotated[
        list[str] | None, typer.Option(metavar="DIR", help="The cluster has it: ship none of it.")
    ] = None,
    as_json: Json = False,
    priority: Priority = 0,
) -> None:
    """Run train, sweep or resume as a Ray job, and follow its log."""
    from orchestrator.jobs.submission import submitting

    environment = {}
    for pair in env or []:
        if "=" not in pair[1:]:
            raise InputError("--env takes NAME=VALUE.")
        variable, _, value = pair.partition("=")
        environment[variable] = value
    submission = submitting.Submission(
        action.value, target, overrides or [], out, pip or [], environment, shared or [], priority
    )
    jobs, name = submitting.submit(submission, address)
    again = f"orchestrator job logs {name} --address {shlex.quote(redact(jobs.address))} --follow"
    if no_wait:
        print(json.dumps({"job": name}) if as_json else name)
        print(f"Submitted. Follow it with: {again}", file=sys.stderr)
        return
    print(f"Submitted {name}. Ctrl-C leaves it running.", file=sys.stderr)
    if pip:
        print("Ray installs the packages first, which can take minutes.", file=sys.stderr)
    try:
        _show_log(jobs, name, follow=True, as_json=as_json)
    except KeyboardInterrupt:
        print(f"\nThe job goes on. Follow it with: {again}", file=sys.stderr)
        raise typer.Exit(130) from None
    ended = jobs.status(name)
    if ended.message:
        print(f"Error: {redact(ended.message)}", file=sys.stderr)
    raise typer.Exit(ended.exit_code or 0)


@job.command()
def status(name: JobId, address: Dashboard) -> None:
    """Print pending, running, succeeded, failed or stopped."""
    found = _jobs(address).status(name)
    print(redact(f"{found.state}\n{found.message}".strip()))


@job.command()
def logs(
    name: JobId,
    address: Dashboard,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
) -> None:
    """Print what the job has printed."""
    _show_log(_jobs(address), name, follow=follow, as_json=False)


@job.command()
def stop(name: JobId, address: Dashboard) -> None:
    """Have the job write its checkpoints and end. `submit resume` takes it up again."""
    jobs = _jobs(address)
    jobs.stop(name)
    for _ in jobs.lines(name, follow=True):
        pass
    print(jobs.status(name).state)


def submitted() -> None:
    """Run the request of `submit`, inside the Ray job."""
    from orchestrator.jobs.submission.entry import asks_for_queue, run_request

    if asks_for_queue():
        from orchestrator.jobs.queue_listing import print_for_submitter

        print_for_submitter()
        return

    def send_back(result: Result) -> None:
        print(_RESULT_MARK + json.dumps(result.to_dict()))

    run_job(run_request, send_back)


def _jobs(address: str) -> "Jobs":
    from orchestrator.jobs.submission.client import Jobs

    return Jobs(address)


def _show_log(jobs: "Jobs", name: str, *, follow: bool, as_json: bool) -> None:
    for line in jobs.lines(name, follow=follow):
        if line.startswith(_RESULT_MARK):
            if as_json:
                print(json.dumps(json.loads(line.removeprefix(_RESULT_MARK)), indent=2))
        elif "\tINFO job_manager.py" not in line and not line.startswith("Running entrypoint"):
            print(redact(line), file=sys.stderr if as_json else sys.stdout, flush=True)
