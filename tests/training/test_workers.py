"""Several workers, in a gloo group that outlives each run."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from orchestrator import OrchestratorError
from orchestrator.storage import Folder
from orchestrator.training import update
from orchestrator.training.ddp import DDPModel
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.saved_model import load_model, score_test
from tests.training.helpers import (
    Recorder,
    assert_same,
    by_hand,
    checkpoints,
    contents,
    experiment,
    net,
    run,
    saved,
    seeded,
    table,
    token_net,
    tokens,
)
from tests.training.tasks import Branching, Faulty, Reporting, Restless, Stopper, Watched

SGD = {"name": "sgd", "lr": 0.5}


def together(pool, workers, *arguments):
    """The outcome, which all ranks must agree on, and what rank 0's observer heard."""
    outcomes, observers = zip(*pool(workers, run, *arguments), strict=True)
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert not any(observer.logs or observer.validations for observer in observers[1:])
    return outcomes[0], observers[0]


def watch(*arguments):
    run(*arguments)
    return Watched.calls


def failure(*arguments):
    with pytest.raises(OrchestratorError) as caught:
        run(*arguments)
    return str(caught.value)


def count_collectives(*arguments):
    """The all-reduces of gradients, and the trainer's own exchanges."""
    reduced = []

    def hook(state, bucket):
        reduced.append(bucket.index())
        return allreduce_hook(state, bucket)

    def counting(*given, **named):
        model = DDPModel(*given, **named)
        model.wrapped.register_comm_hook(None, hook)
        return model

    with (
        mock.patch.object(update, "DDPModel", counting),
        mock.patch.object(
            ProcessGroup, "gather", autospec=True, side_effect=ProcessGroup.gather
        ) as gather,
        mock.patch.object(
            ProcessGroup, "lead", autospec=True, side_effect=ProcessGroup.lead
        ) as lead,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        run(*arguments)
    return len(reduced), gather.call_count + lead.call_count + reduce.call_count - len(reduced)


@pytest.mark.parametrize(
    ("model", "data", "train"),
    [
        (net, table(), {"ema_decay": 0.9}),
        (net, table(classes=0), {"gradient_checkpointing": 2}),
        (token_net, tokens(), {"grad_clip": None}),
        pytest.param(Branching, table(), {}, id="unused parameters"),
    ],
)
def test_two_workers_with_three_micro_batches_end_where_one_does(
    pool, tmp_path, model, data, train
):
    one, alone = run(experiment(model, epochs=4, **train), data, tmp_path / "one")
    settings = experiment(model, epochs=4, grad_accum_steps=3, **train)
    two, heard = together(pool, 2, settings, data, tmp_path / "two")
    assert_same(saved(tmp_path / "two"), saved(tmp_path / "one"), 1e-4)
    assert two.metrics == pytest.approx(one.metrics, rel=1e-3)
    assert heard.series("train/loss") == pytest.approx(alone.series("train/loss"), rel=1e-4)


def test_an_update_costs_one_all_reduce_and_no_other_collective(pool, tmp_path):
    counts = {}
    for steps in (5, 25):
        settings = experiment(max_steps=steps, grad_accum_steps=3, eval_every=99, log_every=99)
        counts[steps] = pool(2, count_collectives, settings, table(), tmp_path / str(steps))[0]
    assert counts[5][0] == 5
    assert counts[25] == (25, counts[5][1])


def test_rows_keep_their_places_and_ranks_have_their_own_randomness(pool, tmp_path):
    data = table(rows=26)
    ranks = pool(2, watch, experiment(Watched, epochs=1, grad_accum_steps=3), data, tmp_path)
    batches = [batch["inputs"][:, 0].tolist() for batch in data.train.batches(16)]
    places = [[(p.update, p.offset, len(rows)) for p, rows, _ in calls] for calls in ranks]
    assert places[0] == [(0, 0, 3), (0, 3, 3), (0, 6, 2), (1, 0, 3), (1, 3, 3), (1, 6, 2)]
    assert places[1] == [(0, 8, 3), (0, 11, 3), (0, 14, 2), (1, 8, 2)]
    calls = ranks[0] + ranks[1]
    for position, rows, _ in calls:
        assert rows == batches[position.update][position.offset :][: len(rows)]
        assert (position.batch_size, position.total_updates) == (16, 2)
    assert len({(p.update, p.seed) for p, _, _ in calls}) == len({p.seed for p, _, _ in calls}) == 2
    assert len({draw for _, _, draw in calls}) == len(calls)


def test_a_task_that_couples_rows_is_called_without_rows_too(pool, tmp_path):
    data, model = table(rows=17), {"name": Watched, "couples_rows": True}
    calls = pool(2, watch, experiment(model, SGD, epochs=1), data, tmp_path / "two")[1]
    assert [len(rows) for _, rows, _ in calls] == [8, 0]
    run(experiment(model, SGD, epochs=1), data, tmp_path / "one")
    assert_same(saved(tmp_path / "two"), saved(tmp_path / "one"))


@pytest.mark.parametrize(("precision", "steps"), [("fp32", 3), ("fp16", 5)])
def test_nan_on_one_rank_ends_all_as_diverged(pool, tmp_path, precision, steps):
    model = {"name": Faulty, "fault": "loss", "first": 2, "on_rank": 1}
    settings = experiment(model, precision=precision)
    outcome, _ = together(pool, 2, settings, table(rows=64), tmp_path)
    assert (outcome.status, outcome.steps) == ("diverged", steps)


def test_an_overflow_on_one_rank_is_skipped_by_all(pool, tmp_path):
    model = {"name": Faulty, "fault": "gradient", "first": 1, "last": 1}
    train = {"precision": "fp16", "loss_scale": 128}
    run(experiment(model, SGD, **train), table(), tmp_path / "one")
    settings = experiment({**model, "on_rank": 1}, SGD, **train)
    together(pool, 2, settings, table(), tmp_path / "two")
    assert_same(saved(tmp_path / "two"), saved(tmp_path / "one"), 2e-3)


@pytest.mark.parametrize(
    ("train", "observer", "ending"),
    [
        ({}, Recorder(stop_at=4), ("stopped", 4)),
        ({}, Recorder(interrupt_after=2), ("interrupted", 3)),
        ({"callbacks": [{"name": Stopper, "at": 5, "on_rank": 1}]}, None, ("completed", 5)),
        ({"max_memory_mb": 1, "memory_check_every": 3}, None, ("interrupted", 3)),
    ],
)
def test_all_ranks_end_together(pool, tmp_path, train, observer, ending):
    outcome, _ = together(pool, 2, experiment(**train), table(), tmp_path, observer)
    assert (outcome.status, outcome.steps) == ending


def test_an_error_found_on_rank_0_is_raised_on_all(pool, tmp_path):
    messages = pool(2, failure, experiment(metric="val/acuracy", mode="max"), table(), tmp_path)
    assert all("Did you mean 'val/accuracy'" in message for message in messages)


@pytest.mark.parametrize(("workers", "after"), [(2, 1), (2, 4), (2, 5), (3, 2)])
def test_workers_resume_to_an_identical_checkpoint(pool, tmp_path, workers, after):
    settings, data = experiment(Restless, precision="fp16", ema_decay=0.9), table()
    whole, _ = together(pool, workers, settings, data, tmp_path / "whole")
    together(pool, workers, settings, data, tmp_path / "cut", Recorder(interrupt_after=after))
    resumed, heard = together(pool, workers, settings, data, tmp_path / "cut")
    assert (heard.start, resumed) == (after + 1, whole)
    ends = [contents(checkpoints(tmp_path / name)[-1]) for name in ("whole", "cut")]
    assert ends[0] == ends[1]


def test_resuming_with_other_numbers_of_workers_loses_no_row(pool, tmp_path):
    data, settings = table(), experiment(epochs=3)
    whole, alone = run(settings, data, tmp_path / "whole")
    together(pool, 2, settings, data, tmp_path / "cut", Recorder(interrupt_after=1))
    _, second = run(settings, data, tmp_path / "cut", Recorder(interrupt_after=6))
    outcome, third = together(pool, 3, settings, data, tmp_path / "cut")
    assert_same(saved(tmp_path / "cut"), saved(tmp_path / "whole"), 1e-4)
    assert outcome.metrics == pytest.approx(whole.metrics, rel=1e-3)
    losses = second.series("train/loss") | third.series("train/loss")
    assert losses == pytest.approx(alone.series("train/loss"), rel=1e-4)


def test_sparse_gradients_with_a_worker_that_has_no_rows(pool, tmp_path):
    run(experiment(token_net, SGD), tokens(rows=19), tmp_path / "one")
    settings = experiment({"name": token_net, "sparse": True}, SGD)
    together(pool, 3, settings, tokens(rows=19), tmp_path / "three")
    assert_same(saved(tmp_path / "three"), saved(tmp_path / "one"))


@pytest.mark.parametrize("rows", [26, 18, 17])
def test_a_short_last_batch_gives_the_gradient_of_one_batch(pool, tmp_path, rows):
    data = table(rows=rows)
    together(pool, 3, experiment(net, SGD, grad_accum_steps=2, grad_clip=None), data, tmp_path)
    model = seeded(net, data)
    by_hand(model, torch.optim.SGD(model.parameters(), lr=0.5), data, clip=None)
    assert_same(saved(tmp_path), model)


@pytest.mark.parametrize("rows", [101, 1])
@pytest.mark.parametrize("workers", [3, 2, 1])
def test_every_row_is_scored_once_with_the_saved_statistics(pool, tmp_path, workers, rows):
    from sklearn.metrics import f1_score, roc_auc_score

    data = table(rows=49, validation=rows, classes=2, test=rows)
    settings = experiment({"name": Reporting, "norm": True}, grad_accum_steps=2)
    outcome, _ = together(pool, workers, settings, data, tmp_path)
    tests = pool(workers, score_test, settings, data, Folder.at(tmp_path))
    task = load_model(Folder.at(tmp_path / "best")).task
    for prefix, split, metrics in [("val", data.validation, outcome.metrics)] + [
        ("test", data.test, each) for each in tests
    ]:
        logits, labels = task.predict(split.tensors).detach(), split.tensors["labels"]
        expected = {
            "rows": rows,
            "loss": F.cross_entropy(logits, labels).item(),
            "accuracy": (logits.argmax(1) == labels).float().mean().item(),
            "f1": f1_score(labels, logits.argmax(1), average="macro"),
        }
        if rows > 1:
            first = split.tensors["inputs"][:, 0]
            expected["auc"] = roc_auc_score(labels, logits.softmax(1)[:, 1])
            expected["positive_mean"] = first[first > 0].mean().item()
        assert {k: metrics[f"{prefix}/{k}"] for k in expected} == pytest.approx(expected, rel=1e-4)


def test_workers_weigh_a_series_by_its_measured_targets(pool, tmp_path):
    data = table(rows=31, validation=11, classes=0)
    for split in (data.train, data.validation):
        labels = split.tensors["labels"]
        split.tensors["label_mask"] = (labels > 0) & (torch.arange(len(labels)) > 3)[:, None]
    data = replace(data, info=replace(data.info, masks_gaps=True))
    settings = experiment(
        optimizer=SGD, batch_size=31, epochs=1, grad_accum_steps=4, grad_clip=None
    )
    outcome, _ = together(pool, 3, settings, data, tmp_path)

    def loss(model, rows):
        return (model(rows["inputs"]) - rows["labels"])[rows["label_mask"]].square().mean()

    model = seeded(net, data)
    loss(model, data.train.tensors).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_same(saved(tmp_path), model)
    assert outcome.metrics["val/loss"] == pytest.approx(loss(model, data.validation.tensors).item())
