"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

ExperimentName = Annotated[
    str, Argument(metavar="EXPERIMENT", help="A YAML file, or the name of a shipped experiment.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[a.b=value]...", help="Settings, with values in YAML.")
]
Directory = Annotated[str, Argument(metavar="DIR", help="A run folder or its URI.")]
Data = Annotated[str, Argument(metavar="DATA", help="A file, folder, glob or URI.")]
Out = Annotated[
    str | None, Option(metavar="DIR", help="The run folder. By default runs/<name>-<timestamp>.")
]
Address = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="A Ray to join, or `local` for one of the job's own."),
]
Priority = Annotated[int, Option(metavar="N", help="In the cluster's queue, higher goes first.")]
Json = Annotated[bool, Option("--json", help="Put one JSON document on stdout, and nothing else.")]
