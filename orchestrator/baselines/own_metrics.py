"""Finding the metrics that a model defines otherwise than its baselines do. It runs on workers."""

import math

from torch import Tensor

from orchestrator.baselines import has_baselines
from orchestrator.baselines.scoring import StandIn
from orchestrator.checkpoint.model_folder import fold_name
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.inference.ensemble import as_prediction
from orchestrator.storage import Folder
from orchestrator.task import Batch, Task
from orchestrator.training.contract import TrialData
from orchestrator.training.distributed import SINGLE_PROCESS
from orchestrator.training.evaluation import evaluate, placed_batches
from orchestrator.training.objective import Objective
from orchestrator.training.randomness import seed_all
from orchestrator.training.records import finite
from orchestrator.training.saved_model import running_best


def own_metrics(experiment: Experiment, data: TrialData, folder: Folder) -> list[str] | None:
    """Name the metrics, such as `loss`, that a trial's model computes in a way of its own.

    One held-out batch is scored by the model's `step`, and again from its predictions in the
    standard way. The result is None where there are no baselines to compare the model with.
    """
    info, train = data.info, experiment.train
    rows = data.validation or data.test
    if not rows or not has_baselines(info):
        return None
    name = f"best/{fold_name(0)}" if data.other_folds else "best"
    with running_best(experiment, info, folder, SINGLE_PROCESS, name) as task:

        def outputs(batch: Batch) -> Tensor:
            return as_prediction(task.predict(batch)).outputs

        def scored(by: Task) -> dict[str, float]:
            seed_all(experiment.seed)  # for a model that draws numbers in evaluation too
            return finite(evaluate(by, [{key: values.clone() for key, values in batch.items()}]))

        batch = next(placed_batches(task, rows, train, SINGLE_PROCESS, together=False))
        assert isinstance(task.objective, Objective)
        own = scored(task)
        try:
            standard = scored(StandIn(outputs, task.objective))
        except (NotImplementedError, InputError):  # It predicts nothing, or not the labels.
            standard = {}
    return [
        name
        for name, value in own.items()
        if not math.isclose(value, standard.get(name, math.nan), rel_tol=1e-4, abs_tol=1e-9)
    ]
