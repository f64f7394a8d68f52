import pytest

from orchestrator import InputError
from orchestrator.cluster.resources import Capacity, Shape, plan_shape
from orchestrator.config.scaling import ScalingConfig

LAPTOP = Capacity([{"CPU": 2}])
GPU_NODES = Capacity([{"CPU": 4}, {"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 4}])
MIXED = Capacity([{"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 1, "accelerator_type:H100": 1}])
GROWING = Capacity([{"CPU": 2}], [{"CPU": 2}] + [{"CPU": 4, "GPU": 1}] * 3)


@pytest.mark.parametrize(
    ("capacity", "scaling", "device", "trials", "shape", "slots"),
    [
        (LAPTOP, {}, "auto", 24, Shape(1, 1, 0), 2),
        (LAPTOP, {}, "auto", 1, Shape(1, 1, 0), 2),
        (LAPTOP, {"workers": 2}, "auto", 24, Shape(2, 1, 0), 1),
        (GPU_NODES, {}, "auto", 24, Shape(1, 3, 1), 8),
        (GPU_NODES, {"workers": 3}, "auto", 24, Shape(3, 5, 1), 2),
        (GPU_NODES, {"gpus_per_worker": 0.25}, "auto", 99, Shape(1, 1, 0.25), 32),
        (GPU_NODES, {"gpus_per_worker": 0.6}, "auto", 99, Shape(1, 3, 0.6), 8),
        (GPU_NODES, {"cpus_per_worker": 10}, "cpu", 24, Shape(1, 10, 0), 2),
        (MIXED, {"accelerator_type": "H100"}, "auto", 24, Shape(1, 7, 1, "H100"), 1),
        (GROWING, {"workers": 2}, "auto", 24, Shape(2, 3, 1), 1),
    ],
)
def test_the_shape_and_number_of_slots(capacity, scaling, device, trials, shape, slots):
    assert plan_shape(ScalingConfig(**scaling), device, trials, capacity) == shape
    assert shape.slots_on(capacity.largest) == slots


@pytest.mark.parametrize(
    ("capacity", "scaling", "device", "said"),
    [
        (LAPTOP, {"workers": 8}, "auto", "needs 8 CPUs .* has only 2 CPUs"),
        (LAPTOP, {"gpus_per_worker": 1}, "auto", "needs 1 CPU and 1 GPU .* 0 GPU available"),
        (LAPTOP, {}, "cuda", "1 GPU .* 0 GPU available"),
        (GPU_NODES, {"gpus_per_worker": 0}, "cuda", "cuda, but with scaling.gpus_per_worker: 0"),
        (GPU_NODES, {"cpus_per_worker": 20}, "cpu", "20 CPUs each.*on 3 nodes"),
        (MIXED, {"accelerator_type": "T4"}, "auto", "1 T4 each"),
        (GROWING, {"workers": 4}, "auto", "4 GPU .* can grow to only 14 CPUs and 3 GPU"),
    ],
)
def test_what_can_never_fit_is_refused(capacity, scaling, device, said):
    with pytest.raises(InputError, match=said):
        plan_shape(ScalingConfig(**scaling), device, 24, capacity)
