"""What a trial's workers are asked to do."""

from typing import Any, Literal

from orchestrator.cluster.messages import TrialRequest
from orchestrator.config.data import OBJECT_PREFIX
from orchestrator.config.experiment import Experiment
from orchestrator.config.sweep import SweepConfig
from orchestrator.runs import layout
from orchestrator.runs.state import TrialState, repeat_seed
from orchestrator.search.idle_keys import untried_rivals
from orchestrator.search.planner import Planner
from orchestrator.storage import Folder


def request_for(
    action: Literal["train", "test"],
    trial: TrialState,
    planner: Planner,
    run: Folder,
    experiment: Experiment,
    data: tuple[str, Any] = ("", None),
) -> TrialRequest:
    """`experiment` is the trial's own, and `data` the key and the reference of its data."""
    state = planner.state
    metrics = {"metric": [*state.objectives], "mode": [*state.objectives.values()]}
    ranking = SweepConfig.model_validate({**metrics, "space": {}})
    light: dict[str, Any] = {"seed": planner.seed_for(trial), "sweep": ranking}
    if experiment.run:
        light["params"] = repeat_params(experiment.params, trial.repeat)
    else:  # Frames stay behind: the workers get their rows from the prepared data.
        sources = experiment.data.sources()
        objects = [k for k, v in sources.items() if not isinstance(v, str)]
        light["data"] = experiment.data.model_copy(update=dict.fromkeys(objects, OBJECT_PREFIX))
    return TrialRequest(
        action,
        experiment.model_copy(update=light),
        *data,
        layout.trial_folder(run, state.kind, trial.key),
        run,
        untried_rivals(state, experiment, trial) if action == "test" else {},
        trial.validations(state.metric) if experiment.run else (),
    )


def repeat_params(params: dict[str, Any], repeat: int) -> dict[str, Any]:
    """Code that seeds itself from `seed` gets a fresh one for each repeat."""
    seeded = repeat and type(params.get("seed")) is int
    return params | {"seed": repeat_seed(params["seed"], repeat)} if seeded else params
