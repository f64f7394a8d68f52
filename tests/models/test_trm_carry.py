"""Deep supervision: which example each place of the batch works on, and for how long."""

import pytest
import torch

from orchestrator.task import Position
from orchestrator.training.contract import share
from tests.models.cases import random_rows
from tests.models.trm_helpers import TOKENS, tiny_trm

PLACES = 7
ROWS = [7, 7, 2, 7, 7, 7, 1, 7, 7, 7]  # Of each update; two batches are short.


def halting_at(q, **arguments):
    task = tiny_trm(**arguments)
    torch.nn.init.constant_(task.halt.bias, q)
    return task


def supervise(task, update, rows=PLACES, places=None, batch_size=PLACES):
    """One step on some places of an update's batch."""
    places = places or range(rows)
    task.position = Position(update, seed=update, batch_size=batch_size, offset=places.start)
    batch = random_rows(TOKENS, rows, seed=update)
    return task.step({name: x[places.start : places.stop] for name, x in batch.items()})


def test_a_busy_place_passes_over_its_row_and_refines_its_own_until_the_last_step():
    task, judge = tiny_trm(), tiny_trm().eval()
    for update in range(7):
        judge.eval_steps = update % 3 + 1
        expected = judge.step(random_rows(TOKENS, PLACES, seed=update - update % 3))
        step = supervise(task, update)
        torch.testing.assert_close(step.loss, expected.loss)
        assert step.metrics["steps_to_halt"] == ((3, PLACES) if update % 3 == 2 else (0, 0))


def test_a_place_takes_the_incoming_row_once_q_is_positive():
    task, judge = halting_at(1.0, exploration=0), halting_at(1.0, eval_steps=1).eval()
    for update in range(3):
        expected = judge.step(random_rows(TOKENS, PLACES, seed=update))
        torch.testing.assert_close(supervise(task, update).loss, expected.loss)


def test_exploring_examples_stay_for_a_uniform_minimum_of_steps():
    task = halting_at(1.0, exploration=0.3, max_steps=4, h_cycles=1, mixer="mlp")
    stayed, waiting = torch.zeros(2000), torch.ones(2000, dtype=torch.bool)
    for update in range(4):
        supervise(task, update, rows=2000, batch_size=2000)
        stayed += waiting
        waiting &= task.training_state()["busy"]
    shares = stayed.long().bincount()[1:] / 2000
    assert shares.tolist() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.03)


def test_a_state_that_overflowed_does_not_spoil_the_next_update():
    task = tiny_trm()
    weights = {name: x.clone() for name, x in task.state_dict().items()}
    torch.nn.init.constant_(task.prefix, torch.inf)
    assert supervise(task, 0).loss.isnan()
    task.load_state_dict(weights)
    assert supervise(task, 1).loss == supervise(tiny_trm(), 1).loss


def test_evaluation_leaves_the_carry_alone():
    task = tiny_trm()
    supervise(task, 0)
    before = task.training_state()
    supervise(task.eval(), 1)
    torch.testing.assert_close(task.training_state(), before)


def worker():
    """Its q differs from example to example, so places halt at different times."""
    task = tiny_trm(exploration=0.5, max_steps=4)
    task.halt.weight.data[0, 0], task.halt.bias.data[0] = 1.0, 0.0
    return task


def losses(workers_at, micro_batches=1):
    """The loss of each update. `workers_at` says at which updates to resume, with how many."""
    workers, found = [], []
    for update, rows in enumerate(ROWS):
        if update in workers_at:
            states = [task.training_state() for task in workers]
            workers = [worker() for _ in range(workers_at[update])]
            for task in workers:
                task.load_training_state(states)
        total = 0.0
        for rank, task in enumerate(workers):
            own = range(rows)[slice(*bounds(share(PLACES, rank, len(workers))))]
            for part in range(micro_batches):
                if places := own[slice(*bounds(share(len(own), part, micro_batches)))]:
                    total += supervise(task, update, rows, places).loss.item() * len(places)
        found.append(total / rows)
    return found


def bounds(places):
    return places.start, places.stop


@pytest.mark.parametrize(
    ("workers_at", "micro_batches"),
    [
        ({0: 1}, 3),
        ({0: 2}, 2),
        ({0: 1, 3: 1}, 1),
        ({0: 3, 2: 1}, 1),
        ({0: 1, 2: 3, 3: 2, 5: 4, 6: 2, 7: 1}, 2),
        ({0: 8, 4: 3}, 1),
    ],
)
def test_the_carry_survives_micro_batches_resumes_and_other_workers(workers_at, micro_batches):
    assert losses(workers_at, micro_batches) == pytest.approx(losses({0: 1}), abs=1e-5)


def test_places_beyond_a_short_batch_wait_unchanged():
    task = tiny_trm()
    supervise(task, 0)
    before = task.training_state()
    supervise(task, 1, rows=2)
    after = task.training_state()
    assert after["steps"].tolist() == [2, 2, 1, 1, 1, 1, 1]
    assert all(torch.equal(before[name][2:], after[name][2:]) for name in before)


def test_a_compiled_step_is_not_compiled_again_for_each_update():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    task, plain = tiny_trm(mixer="mlp"), tiny_trm(mixer="mlp")
    task.step = torch.compile(task.step, backend=backend)
    compiled = []
    for update in range(5):
        torch.testing.assert_close(supervise(task, update).loss, supervise(plain, update).loss)
        compiled.append(len(graphs))
    assert 0 < compiled[1] == compiled[-1]
