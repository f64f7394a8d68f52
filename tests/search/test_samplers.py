import itertools

import pytest

from orchestrator.config.space import Dimension
from orchestrator.search.idle_keys import keys_that_changed_no_score
from orchestrator.search.planner import open_search
from orchestrator.search.samplers import Observation
from tests.runs.record import experiment_of, open_journal


def test_a_huge_grid_is_drawn_lazily():
    space = {"b": Dimension(randint=(1, 10**9)), "a": Dimension(choice=["x", "y"])}
    assert open_search("grid", space, 0).suggest(2 * 10**8 + 1, []) == {"a": 1, "b": 10**8 + 1}


@pytest.mark.parametrize("finished", [0, 24])
def test_tpe_draws_no_setting_that_is_running(finished):
    search = open_search("tpe", dict.fromkeys("ab", Dimension(choice=list(range(8)))), seed=0)
    grid = [{"a": a, "b": b} for a, b in itertools.product(range(8), repeat=2)]
    history = [Observation(d, (abs(d["a"] - 3) + abs(d["b"] - 4),)) for d in grid[::-2][:finished]]
    running = []
    for number in range(finished, finished + 8):
        running.append(search.suggest(number, history, running))
    assert len({tuple(draw.values()) for draw in running}) == 8


@pytest.mark.parametrize(
    ("curve", "named"),
    [
        (lambda a, b: [a, 1], ["b"]),
        (lambda a, b: [1, 1], ["a", "b"]),
        (lambda a, b: [a, a * b], []),
    ],
)
def test_the_keys_that_changed_no_score_are_found(tmp_path, curve, named):
    journal = open_journal(tmp_path, experiment_of())
    for number, (a, b) in enumerate(itertools.product(range(2), repeat=2)):
        journal.record("trial", number=number, repeat=0, draw={"a": a, "b": b}, params={})
        for step, loss in enumerate(curve(a, b), 1):
            found = {"step": step, "metrics": {"val/loss": loss}, "best": True, "proceed": True}
            journal.record("validated", trial=str(number), **found)
        ending = {"status": "completed", "steps": 2, "best_step": 2, "metrics": {}, "reason": None}
        journal.record("ended", trial=str(number), **ending)
    assert keys_that_changed_no_score(journal.state) == named
