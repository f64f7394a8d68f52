"""The compiled update beside the eager one.

Three tests run Inductor. In the others a kernel is the traced graph, run by the interpreter.
"""

import itertools
import random
import shutil
import types

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

from orchestrator import Callback, Step, Task
from orchestrator.training import compile_choice, inductor, onednn
from orchestrator.training.model_state import ModelState
from orchestrator.training.plan import work_on_one_graph
from tests.models.running import after_each_update
from tests.models.test_contract import CASES, data, settings
from tests.training.helpers import (
    Recorder,
    assert_same,
    checkpoints,
    contents,
    experiment,
    net,
    run,
    saved,
    table,
    token_net,
    tokens,
)
from tests.training.kernels import Interpreted, interpret_kernels
from tests.training.test_losses import EVERYTHING, weighted

pytestmark = pytest.mark.skipif(not inductor.compiler(), reason="needs a C++ compiler")
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

NOISY = {"name": net, "norm": True, "dropout": 0.3}
TWO_WIDTHS = {"choice": [8, 16]}
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}


@pytest.fixture
def traces(monkeypatch):
    return interpret_kernels(monkeypatch)


def notices_of(heard):
    return [notice for notice in heard.notices if notice.startswith("train.compile")]


def assert_as_eager(chosen, rows, path, reset=lambda: None, tolerance=2e-5):
    """Returns the notices of the compiled run."""
    reset()
    _, eager = run(chosen._with({"train.compile": False}), rows, path / "eager")
    reset()
    outcome, heard = run(chosen._with({"train.compile": True}), rows, path / "compiled")
    assert outcome.status == "completed"
    assert_same(saved(path / "compiled"), saved(path / "eager"), tolerance)
    for step, logged in eager.logs.items():
        for name in logged.keys() - {"train/rows_per_s", "train/memory_mb"}:
            assert heard.logs[step][name] == pytest.approx(logged[name], abs=100 * tolerance)
    for step, scores in eager.validations.items():
        assert heard.validations[step] == pytest.approx(scores, abs=100 * tolerance)
    return notices_of(heard)


def test_inductor_trains_as_eagerly_resumes_exactly_and_compiles_once(monkeypatch, tmp_path):
    chosen, rows = experiment(NOISY, SGD, "cosine", epochs=4, ema_decay=0.9), table(rows=49)
    assert assert_as_eager(chosen, rows, tmp_path) == []

    # As another process, with other numbers: it neither traces nor compiles.
    monkeypatch.setattr(inductor, "_kernels", {})
    monkeypatch.setattr(inductor, "_trace", None)
    other = {"optimizer.lr": 0.01, "optimizer.weight_decay": 0.1, "train.grad_clip": 0.3}
    chosen = chosen._with({**other, "seed": 3, "model.dropout": 0.1, "train.ema_decay": 0.5})
    assert assert_as_eager(chosen, rows, tmp_path / "other") == []

    chosen, threads = chosen._with({"train.compile": True}), torch.get_num_threads()
    torch.set_num_threads(threads + 1)  # which a small graph does not depend on
    try:
        assert notices_of(run(chosen, rows, tmp_path / "threads")[1]) == []
    finally:
        torch.set_num_threads(threads)

    run(chosen, rows, tmp_path / "paused", Recorder(pause_at=4))
    run(chosen, rows, tmp_path / "paused", Recorder(interrupt_after=10))
    run(chosen, rows, tmp_path / "paused")
    last = [checkpoints(tmp_path / name)[-1] for name in ("paused", "other/compiled")]
    assert contents(last[0]) == contents(last[1])

    diverging = chosen._with({"optimizer.lr": 1e30})
    outcome, heard = run(diverging, rows, tmp_path / "diverged")
    eager, _ = run(diverging._with({"train.compile": False}), rows, tmp_path / "diverged eagerly")
    assert (outcome.status, outcome.steps, notices_of(heard)) == ("diverged", eager.steps, [])
    assert outcome.steps > 1


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, inputs):
        kept = nn.functional.dropout(inputs + torch.randn(len(inputs), 6), 0.3, self.training)
        return super().forward(kept * torch.rand_like(inputs)) * torch.tensor([[1.0, 2.0, 0.5]])


def test_inductor_gives_the_gradients_of_micro_batches_under_bf16(tmp_path):
    chosen = experiment(Noisy, SGD, grad_accum_steps=2, precision="bf16")
    assert assert_as_eager(chosen, table(rows=48), tmp_path, tolerance=5e-3) == []


def wide_net():
    return nn.Sequential(
        nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 520), nn.Tanh(), nn.Linear(520, 3)
    )


@needs_onednn
def test_large_products_by_onednn_train_as_eagerly(monkeypatch, tmp_path):
    monkeypatch.setattr(onednn, "is_faster_here", lambda: True)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    with torch.profiler.profile() as profile:
        assert assert_as_eager(experiment(wide_net, SGD), table(rows=48), tmp_path) == []
    # Five compiled updates, each with the middle layer's output and its two gradients.
    names = [event.name for event in profile.events()]
    assert names.count("mkldnn::_linear_pointwise") == 15


@needs_onednn
@pytest.mark.parametrize("strides", [(40, 1), (1, 40), (0, 1), (1, 1)], ids=str)
def test_onednn_gets_no_operand_with_gaps_or_overlaps(strides, capfd):
    left, right = torch.randn(8, 16), torch.randn(1000).as_strided((16, 24), strides)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        product = torch.ops.orchestrator.product(left, right)
    torch.testing.assert_close(product, left @ right)
    assert ",ref:" not in capfd.readouterr().out  # its slow reference kernel


@needs_onednn
def test_a_product_with_a_parameter_needs_no_gradient():
    """Or else a callback could get a `grad` that does, and that refuses `numpy()`."""
    weight = nn.Parameter(torch.randn(8, 8))
    assert not torch.ops.orchestrator.product(weight, weight).requires_grad


def test_a_product_keeps_from_onednn_if_the_user_turned_that_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.profiler.profile() as profile:
        torch.ops.orchestrator.product(torch.randn(8, 8), torch.randn(8, 8))
    assert not [event for event in profile.events() if "mkldnn" in event.name]


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "adamw", "lr": 0.02, "weight_decay": 0.3, "betas": [0.8, 0.9], "eps": 1e-3},
        {"name": "adam", "lr": 0.02, "weight_decay": 0.1},
        {"name": "sgd", "lr": 0.1, "weight_decay": 0.1},
        {**SGD, "nesterov": True},
        {**SGD, "dampening": 0.5},
        {"name": "adagrad", "lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1},
        {"name": "adamw", "lr": 0.02, "amsgrad": True},
        {"name": "torch.optim:RMSprop", "lr": 0.01},
    ],
    ids=str,
)
def test_each_optimizer_steps_as_torchs_own(optimizer, traces, tmp_path):
    chosen = experiment(net, optimizer, "one_cycle", lr_scales={"0.*": 0.5})
    assert assert_as_eager(chosen, table(), tmp_path) == []
    assert (len(traces), Interpreted.calls) == (2, 7)  # a full batch and a short one


def test_weights_smoothing_and_batches_without_a_label(traces, tmp_path):
    assert assert_as_eager(experiment(**EVERYTHING), weighted(table()), tmp_path / "a") == []
    chosen = experiment(token_net, batch_size=2, ema_decay=0.9)
    rows = tokens()
    rows.train.tensors["labels"][::2] = 0
    assert assert_as_eager(chosen, rows, tmp_path / "b") == []
    assert Interpreted.calls > 30


@pytest.mark.parametrize("family", ["mlp", "fastgrnn", "tabm", "ssm"])
def test_our_models_are_traced(family, traces, tmp_path):
    case = next(case for case in CASES if case.id.startswith(family))
    chosen = settings(case, SGD)._with({"train.gradient_checkpointing": None})
    assert assert_as_eager(chosen, data(case), tmp_path, tolerance=1e-4) == []
    assert Interpreted.calls


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_each_of_our_models_trains_as_eagerly_in_a_run_that_is_worth_compiling(
    case, traces, monkeypatch, tmp_path
):
    monkeypatch.setattr(compile_choice, "LEAST_UPDATES", 1)
    chosen = settings(case, SGD)._with({"train.gradient_checkpointing": None})
    run(chosen._with({"train.compile": False}), data(case), tmp_path / "eager")
    _, heard = run(chosen._with({"train.compile": "auto"}), data(case), tmp_path / "auto")
    assert_same(saved(tmp_path / "auto"), saved(tmp_path / "eager"), 1e-4)
    assert not [notice for notice in notices_of(heard) if "trains eagerly" in notice]


def test_validation_is_compiled_where_it_has_many_batches(traces, tmp_path):
    assert assert_as_eager(experiment(), table(48, 70, classes=2), tmp_path) == []
    assert (len(traces), Interpreted.calls) == (2, 5 + 2 * 4)


def run_interpreted(chosen, rows, path, observer=None):
    with pytest.MonkeyPatch.context() as patch:
        interpret_kernels(patch)
        return notices_of(run(chosen, rows, path, observer)[1]), Interpreted.calls


class ChangingOneRank(Callback):
    def on_update(self, run, loss):
        if run.step == 5 and run.rank == 1:
            run.model[2].register_forward_hook(lambda *_: None)


def test_two_workers_train_as_one_even_if_only_one_stays_compiled(pool, tmp_path):
    chosen, rows = experiment(net, SGD, epochs=3, callbacks=[ChangingOneRank]), table(rows=53)
    run(chosen._with({"train.compile": False}), rows, tmp_path / "eager")
    chosen = chosen._with({"train.compile": True})
    assert pool(2, run_interpreted, chosen, rows, tmp_path / "two") == [([], 11 + 11), ([], 3 + 11)]
    assert_same(saved(tmp_path / "two"), saved(tmp_path / "eager"))
    pool(2, run_interpreted, chosen, rows, tmp_path / "paused", Recorder(pause_at=8))
    pool(2, run_interpreted, chosen, rows, tmp_path / "paused")
    assert_same(saved(tmp_path / "paused"), saved(tmp_path / "two"), 0)


SCALE, SCALES, COUNTER = 1.0, {"now": torch.ones(())}, itertools.count()
settings_module = types.ModuleType("settings_module")
settings_module.scale = 1.0


class Habit(nn.Linear):
    heat = 1.0

    def __init__(self, habit):
        super().__init__(6, 3)
        self.habit, self.calls = habit, 0

    def forward(self, inputs):
        return super().forward(inputs) * self.habit(self, inputs)


def reset():
    globals().update(SCALE=1.0, COUNTER=itertools.count())
    SCALES["now"], Habit.heat, settings_module.scale = torch.ones(()), 1.0, 1.0


def counting(model, inputs):
    model.calls += 1
    return 1.0 if model.calls < 9 else 2.0


def counting_short_batches(model, inputs):
    model.calls += model.training and len(inputs) < 16
    return 1.0 + model.calls


def packing(model, inputs):
    lengths = 1 + (inputs[:, 0] > 0)
    return nn.utils.rnn.pack_padded_sequence(inputs, lengths, True, False).data.mean()


def recomputing(model, inputs):
    def noisy(bias):
        return nn.functional.dropout(bias.expand(len(inputs), 3), 0.5, model.training).exp()

    return checkpoint(noisy, model.bias, use_reentrant=False)


def rescaling(model, inputs):
    model.weight.data = model.weight.data * 0.9
    return 1.0


class Proxy:
    __slots__ = ()
    scale = 2.0

    def __getattr__(self, name):
        raise RuntimeError("It is not connected.")


PROXY = Proxy()


@pytest.mark.parametrize(
    "habit, why",
    [
        (lambda *_: PROXY.scale, "raised a RuntimeError"),
        (counting, "changes its own"),
        (counting_short_batches, "changes its own"),
        (lambda *_: 1.0 if next(COUNTER) < 9 else 2.0, "cannot be seen"),
        (lambda *_: 1.0 if random.random() < 0.8 else 2.0, "random"),
        (lambda _, inputs: 1.0 if inputs.sum() > 0 else 2.0, "reads the value"),
        (lambda _, inputs: inputs[inputs > 0].mean(), "depends on the data"),
        (rescaling, "`data`"),
        (lambda _, inputs: torch.tensor([inputs.mean(), inputs.max()]).sum(), "reads the value"),
        (lambda _, inputs: inputs[:, [inputs[0].argmax()]], "reads the value"),
        (packing, "reads the value"),
        (recomputing, "rewinds"),
    ],
)
def test_a_model_that_no_graph_can_hold_trains_eagerly_with_one_notice(
    habit, why, traces, tmp_path
):
    chosen = experiment({"name": Habit, "habit": habit}, epochs=4)
    (notice,) = assert_as_eager(chosen, table(), tmp_path, reset)
    assert why in notice


def reading(model, inputs):
    return SCALE * SCALES["now"] * model.heat * settings_module.scale


@pytest.mark.parametrize(
    "change, stays_compiled",
    [
        (lambda run: globals().update(SCALE=2.0), False),
        (lambda run: setattr(Habit, "heat", 2.0), False),
        (lambda run: setattr(run.model, "heat", 2.0), False),
        (lambda run: setattr(settings_module, "scale", 2.0), False),
        (lambda run: run.model.register_forward_hook(lambda *args: args[2] * 2), False),
        (lambda run: run.model.weight.register_hook(lambda grad: -grad), False),
        (lambda run: run.model.bias.requires_grad_(False), False),
        (lambda run: run.optimizer.state.clear(), False),
        (lambda run: SCALES["now"].fill_(2.0), True),
        (lambda run: SCALES.update(now=torch.tensor(2.0)), True),
        (lambda run: run.model.weight.data.sub_(run.model.weight.grad), True),
        (lambda run: run.optimizer.param_groups[0].update(lr=0.1, weight_decay=0.5), True),
    ],
)
def test_what_a_callback_changes_late_takes_effect(change, stays_compiled, traces, tmp_path):
    callback = after_each_update(lambda run: change(run) if run.step == 6 else None)
    chosen = experiment({"name": Habit, "habit": reading}, epochs=3, callbacks=[callback])
    notices = assert_as_eager(chosen, table(rows=48), tmp_path, reset)
    assert (len(notices), Interpreted.calls) == ((0, 8) if stays_compiled else (1, 5))


def test_a_hook_on_all_optimizers_is_called(traces, tmp_path):
    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append(None)):
        run(experiment(compile=True), table(), tmp_path)
    assert len(calls) == 8


def two_rates(data, first, second):
    return nn.Sequential(
        *(nn.Linear(6, 8), nn.Dropout(first, inplace=True), nn.Unflatten(1, (4, 2))),
        *(nn.Dropout1d(second), nn.Flatten(), nn.Linear(8, 3)),
    )


def test_trials_with_other_dropout_rates_share_a_graph_and_draw_the_eager_masks(traces, tmp_path):
    def anneal(run):
        run.model[1].p *= 0.9

    callbacks = [after_each_update(anneal)]
    for number, (first, second) in enumerate([(0.2, 0.2), (0.5, 0.1), (0.4, 0.0)]):
        model = {"name": two_rates, "first": first, "second": second}
        chosen = experiment(model, callbacks=callbacks)
        assert assert_as_eager(chosen, table(rows=48), tmp_path / str(number)) == []
    assert (len(traces), Interpreted.calls) == (2, 3 * 5)  # A rate of 0 draws nothing.


class ReadingItsRate(nn.Sequential):
    def __init__(self, rate):
        super().__init__(nn.Dropout(rate), nn.Linear(6, 3))

    def forward(self, inputs):
        return super().forward(inputs) * (1 - self[0].p)


def tied(data, how):
    layers = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    if how == "parameter":
        layers[2].weight = layers[0].weight
    elif how == "memory":
        layers[2].weight.data = layers[0].weight.data
    return layers


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"train.label_smoothing": 0.2}),
        ({"train.class_weights": {"0": 2}}, {"train.class_weights": {"1": 3}}),
        ({"train.lr_scales": {"0.*": 0.1}}, {"train.lr_scales": {"4.*": 0.1}}),
        ({"train.freeze": ["0.bias"]}, {"train.freeze": ["4.bias"]}),
        ({"model": {"name": tied, "how": "not"}}, {"model": {"name": tied, "how": "parameter"}}),
        (
            {"model": {"name": ReadingItsRate, "rate": 0.2}},
            {"model": {"name": ReadingItsRate, "rate": 0.4}},
        ),
    ],
)
def test_a_run_does_not_take_the_graph_of_a_different_one(first, second, traces, tmp_path):
    chosen, rows = experiment(optimizer=SGD, compile=True), table(rows=48)
    run(chosen._with(first), rows, tmp_path / "first")
    assert Interpreted.calls == 5
    assert_as_eager(chosen._with(second), rows, tmp_path)


def test_parameters_that_share_memory_do_not_take_the_graph_of_separate_ones(traces, tmp_path):
    run(experiment({"name": tied, "how": "not"}, SGD, compile=True), table(), tmp_path / "apart")
    (notice,) = assert_as_eager(experiment({"name": tied, "how": "memory"}, SGD), table(), tmp_path)
    assert "share their memory" in notice


def swap_class(model):
    model[1].__class__ = nn.Sigmoid


def reorder(model):
    model._modules["0"] = model._modules.pop("0")
    model._modules["3"] = model._modules.pop("3")


def transpose(model):
    model[0].weight.data = model[0].weight.data.t()


@pytest.mark.parametrize("change", [swap_class, reorder, transpose])
def test_a_late_change_that_replaces_no_object_takes_effect(change, traces, tmp_path):
    callback = after_each_update(lambda run: change(run.model) if run.step == 3 else None)
    chosen = experiment({"name": tied, "how": "not"}, SGD, callbacks=[callback])
    assert len(assert_as_eager(chosen, table(rows=48), tmp_path)) == 1


def test_a_method_that_a_library_adds_to_all_modules_counts_only_if_it_is_called(
    traces, monkeypatch, tmp_path
):
    def impure(module):
        return random.random()

    monkeypatch.setattr(nn.Module, "drawn_number", impure, raising=False)
    assert assert_as_eager(experiment(), table(rows=48), tmp_path) == []
    assert Interpreted.calls
    calling = Habit(lambda model, inputs: model.drawn_number())
    assert "random" in ModelState(calling).obstacle


def test_a_replaced_function_of_torch_takes_effect(traces, monkeypatch, tmp_path):
    rows, linear = table(rows=48), nn.functional.linear

    def replace(run=None):
        monkeypatch.setattr(nn.functional, "linear", lambda *arguments: linear(*arguments) * 2)

    def put_back():
        monkeypatch.setattr(nn.functional, "linear", linear)

    run(experiment(compile=True), rows, tmp_path / "stock")
    assert assert_as_eager(experiment(), rows, tmp_path / "early", replace) == []
    late = experiment(callbacks=[after_each_update(lambda run: run.step == 3 and replace())])
    assert len(assert_as_eager(late, rows, tmp_path / "late", put_back)) == 1


class Adjusting(Task):
    def __init__(self, what):
        super().__init__()
        self.layer, self.what = nn.Linear(6, 3), what

    def step(self, batch):
        if self.what == "labels":
            batch["labels"] = 2 - batch["labels"]
        step = self.score(self.layer(batch["inputs"]), batch)
        if self.what == "loss":
            step.loss += self.layer.weight.square().sum()
        return step


@pytest.mark.parametrize("what", ["labels", "loss"])
def test_validation_keeps_what_a_step_does_around_its_score(what, traces, tmp_path):
    chosen = experiment({"name": Adjusting, "what": what}, SGD)
    assert assert_as_eager(chosen, table(48, 70), tmp_path) == []


def test_a_cache_that_another_user_could_change_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr(inductor, "_kernels", {})
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "orchestrator").mkdir()
    (tmp_path / "orchestrator").chmod(0o777)
    (notice,) = assert_as_eager(experiment(), table(), tmp_path)
    assert "another user" in notice


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


def test_a_change_just_before_a_pause_gives_the_bits_of_an_unbroken_run(traces, tmp_path):
    callback = after_each_update(lambda run: run.step == 6 and globals().update(SCALE=-0.5))
    model = {"name": Habit, "habit": lambda model, _: Reversal.apply(model.bias)}
    chosen = experiment(model, epochs=3, callbacks=[callback], compile=True)
    assert len(assert_as_eager(chosen, table(rows=48), tmp_path, reset)) == 1
    reset()
    run(chosen, table(rows=48), tmp_path / "paused", Recorder(pause_at=6))
    run(chosen, table(rows=48), tmp_path / "paused")
    assert_same(saved(tmp_path / "paused"), saved(tmp_path / "compiled"), 0)
    assert Interpreted.calls == 2 * 5


@pytest.mark.parametrize("loss", ["huber", "torch.nn:SmoothL1Loss"])
def test_regression_with_batch_norm_and_a_micro_batch_of_one_row(loss, traces, tmp_path):
    chosen = experiment(NOISY, SGD, grad_accum_steps=2, loss=loss, ema_decay=0.9)
    assert assert_as_eager(chosen, table(41, 40, classes=0), tmp_path) == []
    assert Interpreted.calls == 2 * 3 + 2 * 5


class Annealed(Task):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 1)

    def step(self, batch):
        return Step(self.layer(batch["inputs"]).square().mean() * (1 + self.position.update))


def test_a_task_that_reads_its_position_trains_eagerly(traces, tmp_path):
    (notice,) = assert_as_eager(experiment(Annealed, SGD), table(), tmp_path)
    assert "position" in notice


@pytest.mark.parametrize("compiler, why", [("no-such-compiler", "no C++"), ("false", "failed")])
def test_without_a_compiler_training_is_eager(compiler, why, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", shutil.which(compiler) or compiler)
    monkeypatch.setattr(inductor, "_compile", lambda *_: 1 / 0)
    (notice,) = assert_as_eager(experiment(), table(), tmp_path)
    assert why in notice


def test_auto_follows_the_plan_and_a_resume_keeps_its_choice(traces, monkeypatch, tmp_path):
    monkeypatch.setattr(compile_choice, "LEAST_UPDATES", 12)
    assert notices_of(run(experiment(epochs=2), table(), tmp_path / "short")[1]) == []
    assert run(experiment(epochs=5), table(), tmp_path / "short")[0].steps == 20
    own = experiment({"name": Habit, "habit": reading}, epochs=3)
    assert notices_of(run(own, table(), tmp_path / "own")[1]) == []
    assert Interpreted.calls == 0

    impatient = experiment(epochs=3)._with({"scaling.timeout": 20})
    assert notices_of(run(impatient, table(), tmp_path / "impatient")[1]) == []

    (notice,) = notices_of(run(experiment(epochs=3), table(), tmp_path / "long")[1])
    assert "is compiled" in notice
    assert Interpreted.calls == 11


@pytest.mark.parametrize(
    "sweep, repays",
    [
        ({"trials": 2000, "space": {"optimizer.lr": {"uniform": [0.1, 1]}}}, True),
        ({"trials": 200, "space": {"optimizer.lr": {"uniform": [0.1, 1]}}}, False),
        ({"trials": 200, "asha": False, "space": {"optimizer.lr": {"uniform": [0.1, 1]}}}, True),
        ({"trials": 2000, "space": {"model.dropout": {"uniform": [0.1, 0.5]}}}, True),
        ({"trials": 2000, "space": {"model.hidden": {"randint": [8, 512]}}}, False),
        ({"trials": 9000, "time_budget": 150, "space": {"model.hidden": TWO_WIDTHS}}, True),
        ({"trials": 9000, "time_budget": 90, "space": {"model.hidden": TWO_WIDTHS}}, False),
        ({"trials": 4000, "space": {"model.hidden": TWO_WIDTHS}}, True),
        ({"trials": 2000, "space": {"train.batch_size": {"choice": [8, 16, 32, 64]}}}, False),
    ],
)
def test_auto_counts_the_updates_that_share_a_graph(sweep, repays):
    chosen = experiment(epochs=27)._with(
        {"sweep": {"search": "random", "asha": {"grace": 1}, **sweep}}
    )
    chosen = chosen._with({"sweep": work_on_one_graph(chosen.sweep)})
    rows = table()
    assert compile_choice.repays_compiling(chosen, rows, net(rows.info), in_sweep=True) == repays
    assert not compile_choice.repays_compiling(chosen, rows, net(rows.info), in_sweep=False)
