"""What `orchestrator check` finds."""

from collections.abc import Iterator

from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import resolved_text
from orchestrator.jobs.preflight import preflight, validates
from orchestrator.report.summary import plain, scores
from orchestrator.tracking.uri import tracking_uri


def check_experiment(experiment: Experiment) -> Iterator[str]:
    """Paragraphs for the user, each as soon as it is known."""
    tracking_uri(experiment.tracking)
    if "sweep" in experiment.model_fields_set and experiment.sweep.space and validates(experiment):
        preflight(experiment, "sweep")
    preflight(experiment, "train")
    yield resolved_text(experiment)

    from orchestrator.jobs.dry_run import SAMPLE_ROWS, dry_run

    tried = dry_run(experiment, experiment.sweep.space)
    data = tried.data
    width = max((len(name) for name, _ in data.columns), default=0)
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in data.rows.items() if rows)
    lines = [f"Rows, from a sample of up to about {SAMPLE_ROWS:,}: {sizes}"]
    lines += [f"  {name:{width}}  {reading}" for name, reading in data.columns]
    lines += [*data.notes, *tried.notices, ""]
    lines.append(f"A model of {tried.parameters:,} parameters takes {data.info.kind} data.")
    lines.append(f"After one update: {scores(tried.metrics, 'val/loss')}")
    lines.append("Its checkpoint was written and read back. The experiment is ready to run.")
    yield plain("\n".join(lines)).plain
