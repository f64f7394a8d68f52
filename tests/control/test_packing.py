import pytest

from orchestrator import Experiment, InputError
from orchestrator.cluster.resources import Shape
from orchestrator.control.sizing import Packing
from orchestrator.failure import Failure

NO_MEMORY = Failure("torch.OutOfMemoryError: CUDA out of memory.")


@pytest.mark.parametrize("share, together", [(0.0, 8), (0.01, 8), (0.25, 3), (0.39, 2), (0.9, 1)])
def test_the_first_trials_memory_decides_how_many_share_a_card(share, together):
    packing = Packing()
    assert (packing.measured(None), packing.gpus([])) == (False, 1)
    assert packing.measured(share) and not packing.measured(0.5)
    assert Shape(1, 1, packing.gpus([])).slots_on([{"CPU": 64, "GPU": 2}]) == 2 * together


def test_a_trial_that_overflows_gets_a_whole_card_once_and_the_others_more_room():
    packing = Packing(together=8)
    assert not packing.overflowed("3", Failure("ValueError: no"), 0.125)
    assert packing.overflowed("3", NO_MEMORY, 0.125)
    assert (packing.gpus(["4", "3"]), packing.gpus(["4"])) == (1, 0.25)
    assert not packing.overflowed("3", NO_MEMORY, 1)


def test_it_takes_one_worker_and_our_loop():
    with pytest.raises(InputError, match="needs workers: 1"):
        Experiment.from_file("mlp", ["scaling.gpus_per_worker=pack", "scaling.workers=2"])
    with pytest.raises(InputError, match="pack cannot measure"):
        Experiment.from_dict({"run": ["true"], "scaling": {"gpus_per_worker": "pack"}})
