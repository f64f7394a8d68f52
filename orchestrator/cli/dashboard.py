"""The command that serves the live page."""

import contextlib
from typing import Annotated

import typer

from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.storage import Folder


def dashboard(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="A folder or URI. By default runs/.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=65535, help="On 127.0.0.1. By default 8420, or else a free one."
        ),
    ] = None,
) -> None:
    """Serve a live page of all runs under a folder, for this machine only."""
    from orchestrator.dashboard.server import Dashboard

    root = Folder.at(folder or "runs")
    if folder and not root.is_folder():
        raise InputError(f"There is no folder {root}.")
    with contextlib.suppress(KeyboardInterrupt):
        server = Dashboard(root, port)
        print(server.address)
        print(f"It shows the runs in {redact(str(root))}. Ctrl-C closes it.", flush=True)
        server.serve()
