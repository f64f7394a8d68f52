"""Choosing a sweep's first rung before its first trial, once for the whole job."""

import logging
import threading
from collections.abc import Callable
from typing import Literal

from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.control.datasets import prepare_for
from orchestrator.runs.journal import Journal
from orchestrator.search.first_rung import choose_grace, needs_rows
from orchestrator.storage import Folder

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def record_first_rung(
    experiment: Experiment,
    journal: Journal,
    run: Folder,
    engine: Literal["local", "ray"],
    tick: Callable[[], None],
) -> None:
    """Choose and record ASHA's first rung. `tick` runs meanwhile, and may raise to end the wait."""
    asha = experiment.sweep.asha
    if not asha or asha.grace != "auto" or journal.state.grace:
        return
    rows: list[int] = []

    def count_rows() -> None:
        try:  # The trials find the data in the cache.
            trial = next(effect.variants(experiment, "data"))
            rows.append(prepare_for(journal, run, trial, engine).rows["train"])
        except (Exception, SystemExit):
            logger.warning("The rows could not be counted. A trial will say why.", exc_info=True)

    if needs_rows(experiment):
        # A daemon, so that a signal need not wait for a large file.
        thread = threading.Thread(target=count_rows, name="rows", daemon=True)
        thread.start()
        while thread.is_alive():
            tick()
            thread.join(_POLL_SECONDS)
    grace = choose_grace(experiment, rows[0] if rows else None)
    journal.record("first_rung", grace=grace)
    journal.notice(f"ASHA first compares trials at validation {grace} (sweep.asha.grace).")
