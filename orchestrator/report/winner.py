"""The winner's settings as an experiment file, and the command that trains it again."""

import shlex

from orchestrator.checkpoint.model_folder import fold_name, whole_description
from orchestrator.config import yaml_io
from orchestrator.config.effect import sections
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import ranking_of, resolved
from orchestrator.config.sweep import SweepConfig
from orchestrator.redact import masked
from orchestrator.report.job import JobView
from orchestrator.runs import layout
from orchestrator.runs.editable import write_editable
from orchestrator.runs.state import repeat_seed
from orchestrator.storage import Folder


def write_winner(experiment: Experiment, run: Folder) -> None:
    """Write `winner.yaml` from the winning trial's experiment, on the sweep's own seed."""
    settings = resolved(experiment.model_copy(update={"sweep": SweepConfig(space={})}))
    del settings["sweep"]
    if experiment.run:
        metric, mode = ranking_of(experiment, "sweep")
        settings["sweep"] = {"metric": metric, "mode": mode}
    elif experiment.train.compile == "auto":  # A single run might choose otherwise than the sweep.
        settings["train"]["compile"] = _was_compiled(run / layout.BEST)
    # A setting that mattered only to other trials would now be refused as having no effect.
    for section in sections(experiment):
        for key in getattr(experiment, section).idle_keys():
            settings[section].pop(key, None)
    heading = "# The settings that won the sweep. Run them with `orchestrator train`.\n"
    if experiment.sweep.pbt:
        heading += "# They are its last ones. The report has those that it had on its way.\n"
    write_editable(run, layout.WINNER, (heading + yaml_io.dump(masked(settings))).encode())


def _was_compiled(best: Folder) -> bool:
    model = whole_description(best) or whole_description(best / fold_name(0))
    return bool(model and model.get("compiled"))


def command(job: JobView) -> str | None:
    """Return the command that trains the winner again. For a bucket it names a local copy."""
    file = layout.WINNER if job.is_sweep else layout.EXPERIMENT
    if not job.best or (job.is_sweep and not job.state.winner) or not job.run.exists(file):
        return None
    words = ["orchestrator", "train", str(job.run.local / file) if job.run.local else file]
    if job.best.repeat:
        # A run on a fresh seed keeps the sweep's split.
        seed = job.state.settings.get("seed", 0)
        words.append(f"seed={repeat_seed(seed, job.best.repeat)}")
        params_seed = job.state.settings.get("params", {}).get("seed")
        if type(params_seed) is int:
            words.append(f"params.seed={repeat_seed(params_seed, job.best.repeat)}")
        data = job.state.settings.get("data")
        if data and data.get("seed") is None and "data.seed" not in job.best.params:
            words.append(f"data.seed={seed}")
    return shlex.join(words)
