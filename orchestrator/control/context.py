"""What a backend is told of its job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.config.experiment import Experiment
from orchestrator.runs.journal import Journal
from orchestrator.search.planner import Planner
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.data.prepare.prepared import Prepared


@dataclass(frozen=True)
class JobContext:
    experiment: Experiment
    run: Folder
    journal: Journal
    planner: Planner
    on_data: Callable[[str, Experiment, "Prepared"], None]
    """It is called with each trial's key, its settings and the data that it is about to use."""
