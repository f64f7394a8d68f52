"""The `orchestrator` command."""

import gc
import os
import sys

import typer

from orchestrator.cli import cluster, experiments, jobs, models, remote, results
from orchestrator.errors import InputError
from orchestrator.failure import Failure
from orchestrator.redact import redact

app = typer.Typer(
    help="Train and sweep PyTorch models on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    experiments.init,
    experiments.check,
    jobs.train,
    jobs.sweep,
    jobs.resume,
    jobs.stop,
    cluster.queue,
    results.runs,
    results.status,
    results.logs,
    results.table,
    results.compare,
    results.report,
    models.evaluate,
    models.predict,
    models.export,
    remote.submit,
    results.dashboard,
    results.ui,
    cluster.up,
    cluster.down,
):
    app.command()(command)
app.command("list")(experiments.list_shipped)
app.command(hidden=True)(remote.submitted)
app.add_typer(remote.job, name="job")


def run(arguments: list[str]) -> int:
    """Run a command, and return 0 if done, 1 if it failed, 2 for bad input, or 128 + a signal."""
    try:
        app(arguments, prog_name="orchestrator", obj=arguments)  # --detach runs them again
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else 1
    except Exception as error:
        print(f"Error: {redact(str(Failure.of(error)))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def main() -> None:
    # Importing torch, Ray and MLflow makes 350,000 objects, which no collection will free.
    gc.set_threshold(50_000)
    code = run(sys.argv[1:])
    if "orchestrator.sidecar" in sys.modules:
        from orchestrator import sidecar

        sidecar.end_idle()
    if "ray" not in sys.modules:
        gc.freeze()
        sys.exit(code)
    # All is written and Ray is stopped. Unloading it and torch would take seconds more.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
