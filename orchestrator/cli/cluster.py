"""The commands about a cluster: its queue, and a Ray that is kept ready between jobs."""

import json
import sys
from typing import Annotated

import typer

from orchestrator.cli.arguments import Json


def queue(
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT|URL",
            help="A Ray head, or its dashboard. By default the Rays of this machine.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the jobs that run or wait on a cluster."""
    from orchestrator.jobs.queue_listing import queued_jobs
    from orchestrator.report.listing import queue_lines

    jobs = queued_jobs(address, lambda text: print(text, file=sys.stderr))
    if as_json:
        print(json.dumps(jobs, indent=2))
    else:
        print(*queue_lines(jobs), sep="\n")


def up(
    slots: Annotated[
        int | None, typer.Option(min=1, help="The most trials that a job runs at once.")
    ] = None,
) -> None:
    """Keep a local Ray ready, so that jobs start sooner. Ends after an idle hour."""
    from orchestrator.cluster import local_ray

    print(local_ray.up(slots))


def down() -> None:
    """End what `up` has started."""
    from orchestrator.cluster import local_ray

    print("Stopped." if local_ray.down() else "Nothing is up.")
