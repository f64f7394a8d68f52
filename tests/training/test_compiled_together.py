"""A worker that would wait for another's compiler builds the later graphs instead."""

import itertools

import pytest
from filelock import FileLock, Timeout

from orchestrator.training import inductor
from tests.training.helpers import assert_same, experiment, net, run, saved, table
from tests.training.kernels import Interpreted

pytestmark = pytest.mark.skipif(not inductor.compiler(), reason="needs a C++ compiler")


def train(chosen, path, is_second):
    """Returns the graphs that were built, in their order."""
    built, attempts = [], itertools.count()

    class HeldAtFirst(FileLock):
        def acquire(self, *arguments, **keywords):
            if is_second and next(attempts) == 0:
                raise Timeout(self.lock_file)
            return super().acquire(*arguments, **keywords)

    def build(computation, *_):
        rows = len(computation.inputs[-1])
        built.append("validation" if computation.least_operations else f"update of {rows}")
        return Interpreted(inductor._trace(computation))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(path / "cache"))
        patch.setattr(inductor, "_kernels", {})
        patch.setattr(inductor, "_build", build)
        patch.setattr(inductor, "FileLock", HeldAtFirst)
        run(chosen, table(53, 70), path / "run")
    return built


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_a_second_worker_builds_later_graphs_first_and_trains_the_same(ema_decay, tmp_path):
    model = {"name": net, "norm": True, "dropout": 0.3}
    chosen = experiment(model, compile=True, ema_decay=ema_decay)
    later = ["update of 5", "validation"]
    assert train(chosen, tmp_path / "first", is_second=False) == ["update of 16", *later]
    assert train(chosen, tmp_path / "second", is_second=True) == [*later, "update of 16"]
    assert_same(saved(tmp_path / "second" / "run"), saved(tmp_path / "first" / "run"), 0)
