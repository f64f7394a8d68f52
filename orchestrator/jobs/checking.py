"""What `orchestrator check` finds."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from orchestrator.config.effect import with_swept_arguments, with_variant
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import resolved_text
from orchestrator.errors import RunError
from orchestrator.jobs.preflight import preflight
from orchestrator.programs.contract import Supervisor
from orchestrator.programs.running import run_program
from orchestrator.report.text import pairs, plain, scores
from orchestrator.storage import Folder
from orchestrator.tracking.uri import tracking_uri
from orchestrator.training.contract import Verdict
from orchestrator.worker.checks import validates
from orchestrator.worker.runners import program_of


def check_experiment(experiment: Experiment, verbose: bool = False) -> Iterator[str]:
    """Yield paragraphs for the user, each as soon as it is known. `verbose` adds the settings."""
    tracking_uri(experiment.tracking)
    sweep = experiment.sweep
    is_sweep = "sweep" in experiment.model_fields_set and (sweep.space or sweep.variants)
    if is_sweep and validates(experiment):
        experiment = preflight(experiment, "sweep")
    by_heading = {f"Variant {name}:\n": with_variant(experiment, name) for name in sweep.variants}
    if not by_heading:
        by_heading = {"": experiment}
    for index, (heading, variant) in enumerate(by_heading.items()):
        complete = preflight(with_swept_arguments(variant), "train")
        if verbose and index == 0:
            yield resolved_text(experiment)
        found = _check_program(complete) if variant.run else _check_model(complete, variant)
        yield plain(heading).plain + found


def _check_model(complete: Experiment, experiment: Experiment) -> str:
    from orchestrator.worker.dry_run import SAMPLE_ROWS, dry_run

    tried = dry_run(complete, experiment.sweep.space)
    data = tried.data
    width = max((len(name) for name, _ in data.columns), default=0)
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in data.rows.items() if rows)
    lines = [f"Rows, from a sample of up to about {SAMPLE_ROWS:,}: {sizes}"]
    lines += data.split.sentences
    lines += [f"  {name:{width}}  {reading}" for name, reading in data.columns]
    lines += [*data.notes, *tried.notices, ""]
    lines.append(f"A model of {tried.parameters:,} parameters takes {data.info.kind} data.")
    lines.append(f"After one update: {scores(tried.metrics, 'val/loss')}")
    lines.append("Its checkpoint was written and read back. The experiment is ready to run.")
    return plain("\n".join(lines)).plain


@dataclass
class _FirstReport(Supervisor):
    metrics: Mapping[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def validated(self, step: int, metrics: Mapping[str, float], best: bool) -> Verdict:
        self.metrics = metrics
        return "stop"

    def notice(self, text: str) -> None:
        self.notices.append(text)


def _check_program(experiment: Experiment) -> str:
    first_report = _FirstReport(distributed=experiment.scaling.workers > 1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(first_report.forker):
        try:
            outcome = run_program(program_of(experiment, Folder.at(scratch)), first_report)
        except RuntimeError as error:
            if not _needs_ray_train_worker(error):
                raise
            return "The code runs as far as its first call of Ray Train, which needs real workers."
    if outcome.status == "diverged":
        raise RunError(f"At the first report, {outcome.reason}")
    lines = [
        *first_report.notices,
        f"First report: {pairs(first_report.metrics)}",
        "The experiment is ready to run.",
    ]
    return plain("\n".join(lines)).plain


def _needs_ray_train_worker(error: RuntimeError) -> bool:
    """Recognise a call of Ray Train outside its workers. Ray gives that error nothing but text."""
    return "outside of a Ray Train" in str(error)
