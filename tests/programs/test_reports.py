"""Steps, folds and stages, as a job records them."""

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.cli.main import run
from orchestrator.programs.contract import Program, Supervisor
from orchestrator.programs.reports import Reports
from orchestrator.storage import Folder

LOSS = {"val/loss": r"val loss (\S+)"}
COUNTED = LOSS | {"step": r"epoch (\S+)", "train/loss": r"train loss (\S+)"}


@pytest.fixture
def train(write, tmp_path):
    """Returns the best trial, and each metric's values by step."""

    def train(source, **settings):
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        result = orchestrator.train(write(source, **settings), folder, quiet=True, in_process=True)
        curves = {}
        for point in result.history().itertuples():
            curves.setdefault(point.metric, {})[point.step] = point.value
        return result.best, curves

    return train


def printing(*lines):
    return f"print({chr(10).join(lines)!r})"


@pytest.mark.parametrize(
    ("lines", "curve", "best"),
    [
        (["epoch 10/30 val loss 3", "epoch 20/30 val loss 1"], {10: 3, 20: 1}, 20),
        (["val loss 1", "epoch 4", "epoch 5", "val loss 2"], {0: 1, 5: 2}, 0),
        (["\repoch 5 40%\r     \rval loss 2"], {5: 2}, 5),
        (["epoch 10 val loss 3", "epoch 10 val loss 2"], {10: 3, 11: 2}, 11),
        (["epoch 1 val loss 1", "epoch 2 val loss 2", "best: epoch 1 val loss 1"], {1: 1, 2: 2}, 1),
    ],
)
def test_a_score_has_the_step_of_its_own_line_or_an_earlier_one(train, lines, curve, best):
    trial, curves = train(printing(*lines), metrics=COUNTED)
    assert curves == {"val/loss": curve}
    assert (trial.step, trial.metrics["val/loss"]) == (best, curve[best])


def test_a_step_pattern_that_never_matches_is_named(train):
    with pytest.raises(InputError, match=r"metrics.step: 'epoch .*' matched no line"):
        train(printing("Epoch 1 val loss 1"), metrics=COUNTED)


def test_other_metrics_are_those_of_the_best_validations_time(train):
    lines = ["train loss 9", "train loss 8", "val loss 3", "train loss 7", "train loss 6"]
    lines += ["val loss 1", "train loss 5", "train loss 4", "val loss 2", "test accuracy 74%"]
    metrics = LOSS | {"train/loss": r"train loss (\S+)", "test/accuracy": r"test accuracy (\S+)"}
    trial, curves = train(printing(*lines), metrics=metrics)
    assert (trial.step, trial.metrics["train/loss"]) == (2, 6)
    assert curves["test/accuracy"] == {3: 74}


def test_a_fraction_is_a_score_and_other_text_is_shown(write, train, tmp_path, capsys):
    settings = {"metrics": {"val/accuracy": r"accuracy:\s*(\S+)"}}
    settings["sweep"] = {"metric": "val/accuracy"}
    source = "for n in (610, 740, 700): print(f'accuracy: {n}/1000 ({n / 10}%)')"
    assert train(source, **settings)[0].metrics["val/accuracy"] == 0.74
    write("print('accuracy: 0,74')", **settings)
    assert run(["train", write.file, "--in-process", "--out", str(tmp_path / "bad")]) == 2
    assert r"'accuracy:\s*(\S+)' captured '0,74'" in " ".join(capsys.readouterr().err.split())


FOLDS = """
from orchestrator import trial
for scores in ([9, 8], [3, 1], [6, 7]):
    for epoch, score in enumerate(scores, {first}):
        {each}
{end}
"""
PRINT = "print('epoch', epoch, 'train loss', 10 * score, '\\nval loss', score)"
REPORT = "trial.report({'val/loss': score, 'train/loss': 10 * score}, epoch)"


@pytest.mark.parametrize(
    ("first", "each", "end", "score"),
    [
        (1, PRINT, "", 5),
        (0, PRINT, "", 5),
        (1, PRINT, "print('mean val loss 5.5')", 5.5),
        (1, REPORT, "", 5),
        (0, REPORT, "trial.report(5.5)", 5.5),
    ],
)
def test_a_step_that_starts_again_begins_a_fold(train, first, each, end, score):
    source = FOLDS.format(first=first, each=each, end=end)
    trial, curves = train(source, metrics=COUNTED if each == PRINT else {})
    assert trial.metrics["val/loss"] == score
    assert list(curves["val/loss"].values()) == [9, 8, 3, 1, 6, 7, score]
    assert end or trial.metrics["train/loss"] == 50


def test_scoring_the_best_checkpoint_again_is_no_fold(train):
    lines = [f"epoch {epoch} val loss {score}" for epoch, score in enumerate([9, 4.6, 6], 1)]
    trial, _ = train(printing(*lines, "best: epoch 2 val loss 5"), metrics=COUNTED)
    assert (trial.step, trial.metrics["val/loss"]) == (2, 4.6)


def test_folds_may_begin_with_the_same_score(train):
    lines = ["epoch 1 val loss 9", "epoch 2 val loss 8", "epoch 1 val loss 9", "epoch 2 val loss 2"]
    assert train(printing(*lines), metrics=COUNTED)[0].metrics["val/loss"] == 5


def test_folds_that_print_only_their_last_score_are_averaged(train):
    source = "for score in (8, 1, 6): print('epoch 1\\nepoch 2\\nval loss', score)"
    assert train(source, metrics=COUNTED)[0].metrics["val/loss"] == 5


def sweep(write, tmp_path, source):
    space = {"params.n": {"choice": [0, 1]}}
    experiment = write(source, sweep={"search": "grid", "asha": {"grace": 1}, "space": space})
    return orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)


def test_a_trial_stopped_in_an_easy_fold_does_not_beat_a_mean(write, tmp_path):
    source = """
    from orchestrator import trial
    for scores in ([2, 1], [10, 9]):
        for epoch, score in enumerate(scores, 1):
            trial.report(score + trial.params["n"], epoch)
    """
    result = sweep(write, tmp_path, source)
    found = [(trial.status, trial.metrics["val/loss"]) for trial in result.trials]
    assert found == [("completed", 5), ("stopped", 3)] and result.best.params == {"params.n": 0}


def test_no_trial_is_stopped_for_its_untrained_model(write, tmp_path):
    source = """
    from orchestrator import trial
    n = trial.params["n"]
    for step, score in {0: 9 + n, 100: 5 - n, 200: 4 - n}.items():
        trial.report(score, step)
    """
    result = sweep(write, tmp_path, source)
    assert (result.best.params, result.best.step) == ({"params.n": 1}, 200)


def test_a_resumed_script_keeps_the_scores_before_its_checkpoint(tmp_path):
    earlier = [(10, {"val/loss": 1.0}), (20, {"val/loss": 3.0}), (30, {"val/loss": 0.5})]
    program = Program(None, {}, COUNTED, None, 0, "val/loss", "min", Folder.at(tmp_path), earlier)
    reports = Reports(program, Supervisor(), kept_files=True)
    for step, score in {30: 2.0, 40: 4.0}.items():
        reports.saw_step(step)
        reports.add({"val/loss": score})
    outcome = reports.outcome()
    assert (outcome.best_step, outcome.metrics, outcome.steps) == (10, {"val/loss": 1}, 40)


def test_a_pattern_that_backtracks_ends_the_job(write, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.programs.patterns._MOST_SECONDS", 0.1)
    source = "import time\nwhile True:\n    print('a' * 60 + '! loss 1')\n    time.sleep(0.01)"
    write(source, metrics={"val/loss": r"(?:a|a)+ loss (\S+)"})
    assert run(["train", write.file, "--in-process", "--out", str(tmp_path / "run")]) == 2
    assert r"'(?:a|a)+ loss (\S+)' takes too long" in " ".join(capsys.readouterr().err.split())


LIGHTNING = """
import pickle, torch
import {package} as L
from orchestrator import trial

class Net(L.LightningModule):
    def __init__(self, *scores):
        super().__init__()
        self.layer, self.scores = torch.nn.Linear(1, 1), list(scores)
    def training_step(self, batch):
        self.log("train_loss", 30.0 - 10 * self.current_epoch, on_step=False, on_epoch=True)
        return self.layer(batch).square().mean()
    def validation_step(self, batch):
        self.log("val_loss", 0.0 if self.trainer.sanity_checking else float(self.scores.pop(0)))
    def test_step(self, batch):
        self.log("test_accuracy", 0.75)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

rows, row = (torch.utils.data.DataLoader(torch.ones(count, 1)) for count in (2, 1))
callbacks = [L.Callback()]

def trainer(epochs=2, **more):
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    more = dict(enable_checkpointing=False, callbacks=callbacks) | more
    return L.Trainer(max_epochs=epochs, accelerator="cpu", **quiet, **more)

"""
VAL_LOSS = {"metric": "val_loss"}


@pytest.fixture
def lightning(train):
    def lightning(source, package="lightning", **settings):
        return train(LIGHTNING.format(package=package) + source, sweep=VAL_LOSS, **settings)

    return lightning


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_lightnings_metrics_come_at_their_true_epoch(lightning, package):
    source = """
net = Net(3, 2, 1, 0, 0)
fitter = pickle.loads(pickle.dumps(trainer(3)))
fitter.fit(net, rows, row)
fitter.validate(net, row)
trainer().validate(net, row)
trainer().test(net, row)
"""
    trial, curves = lightning(source, package)
    assert curves == {
        "val_loss": {2: 3, 4: 2, 6: 1},
        "train_loss": {2: 30, 4: 20, 6: 10},
        "test_accuracy": {6: 0.75},
    }
    assert (trial.step, trial.metrics["train_loss"]) == (6, 10)


@pytest.mark.parametrize(
    ("option", "curve"),
    [("val_check_interval=1", {1: 4, 2: 3, 3: 2, 4: 1}), ("check_val_every_n_epoch=2", {4: 4})],
)
def test_lightning_repeats_no_stale_metric(lightning, option, curve):
    epochs = 2 if len(curve) > 1 else 3
    _, curves = lightning(f"trainer({epochs}, {option}).fit(Net(4, 3, 2, 1), rows, row)")
    assert curves["val_loss"] == curve
    assert curves["train_loss"] == dict([(2, 30), (4, 20), (6, 10)][:epochs])


EACH_FOLD = "for scores in ([9, 8], [3, 1], [6, 7]):\n    trainer().fit(Net(*scores), rows, row)\n"
SEVERAL_FITS = {
    "folds": (EACH_FOLD, 5),
    "folds and their mean": (EACH_FOLD + "trial.report({'val_loss': 5.5})", 5.5),
    "a report for each fold": (EACH_FOLD + "    trial.report(scores[1] + 2 / 3)", 6),
    "both": (EACH_FOLD + "    trial.report(scores[1])\ntrial.report(5.5)", 5.5),
    "stages": ("net = Net(1, 2, 4, 5)\nfor _ in 'ab': trainer().fit(net, rows, row)", 4),
    "a fit that goes on": (
        "net, fitter = Net(1, 2, 4), trainer()\nfitter.fit(net, rows, row)\n"
        "fitter.fit_loop.max_epochs = 3\nfitter.fit(net, rows, row)",
        1,
    ),
    "a baseline": (
        "net = Net(1, 4, 5)\ntrainer().validate(net, row)\ntrainer().fit(net, rows, row)",
        4,
    ),
    "a search for the rate": (
        "from lightning.pytorch.tuner import Tuner\n"
        "net, fitter = Net(*[1] * 9), trainer(default_root_dir=trial.folder)\n"
        "Tuner(fitter).lr_find(net, rows, row, num_training=4, update_attr=False)\n"
        "net.scores = [5, 4]\nfitter.fit(net, rows, row)",
        4,
    ),
}


@pytest.mark.parametrize("name", SEVERAL_FITS)
def test_several_fits_are_never_scored_as_the_luckiest(lightning, name):
    source, score = SEVERAL_FITS[name]
    assert lightning(source)[0].metrics["val_loss"] == pytest.approx(score)


@pytest.mark.parametrize(("interval", "step"), [(1.0, 2), (0.5, 1)])
def test_a_stopped_lightning_trial_has_the_checkpoint_of_its_score(write, tmp_path, interval, step):
    import torch

    source = f"""
saving = L.pytorch.callbacks.ModelCheckpoint(trial.folder, save_last=True)
fitter = trainer(callbacks=[saving], enable_checkpointing=True, val_check_interval={interval})
fitter.fit(Net(*[trial.params["n"]] * 4), rows, row)
"""
    settings = VAL_LOSS | {"search": "grid", "space": {"params.n": {"choice": [0, 1]}}}
    settings["asha"] = {"grace": 1}
    experiment = write(LIGHTNING.format(package="lightning") + source, sweep=settings)
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    assert (result.trials[1].status, result.trials[1].steps) == ("stopped", step)
    assert torch.load(tmp_path / "run/trials/1/files/last.ckpt")["global_step"] == step


def test_best_holds_lightnings_checkpoint_of_the_best_validation(write, tmp_path):
    import torch

    source = "trainer(3, enable_checkpointing=True).fit(Net(3, 1, 2), rows, row)"
    experiment = write(LIGHTNING.format(package="lightning") + source, sweep=VAL_LOSS)
    orchestrator.train(experiment, tmp_path / "run", quiet=True, in_process=True)
    [checkpoint] = (tmp_path / "run/best").rglob("*.ckpt")
    assert torch.load(checkpoint)["global_step"] == 4


TRANSFORMERS = """
import torch, orchestrator
from transformers import Trainer, TrainingArguments

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def forward(self, x, labels):
        loss = self.layer(x).square().mean() if self.training else torch.tensor(scores.pop(0))
        return {"loss": loss}

scores, net = [9.0, 8.0, 0.0, 3.0, 1.0, 0.0, 6.0, 7.0, 0.0], Net()
rows = [{"x": torch.ones(1), "labels": 0}]
settings = dict(num_train_epochs=2, eval_strategy="epoch", save_strategy="no", use_cpu=True)
for _ in range(3):
    arguments = TrainingArguments(orchestrator.trial.folder, **settings)
    trainer = Trainer(MODEL, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.add_callback(orchestrator.transformers_callback())
    trainer.train()
    trainer.evaluate()
"""


@pytest.mark.parametrize(("model", "score"), [("Net()", 5), ("net", 6)])
def test_transformers_folds_are_averaged_and_of_stages_the_last_counts(train, model, score):
    trial, _ = train(TRANSFORMERS.replace("MODEL", model), sweep={"metric": "eval_loss"})
    assert trial.metrics["eval_loss"] == score
