"""Each script is really run, and the guessed patterns are tried on what it prints."""

import contextlib
import io
import logging
import re
import textwrap

import pytest

from orchestrator.scaffold.script.scores import scores_of
from orchestrator.scaffold.script.source import Source

BOTH = {"val/loss": ["0.25"], "train/loss": ["0.5"]}
STEP = {"step": ["3"]}


def guess(tmp_path, code):
    """The metric, and what each pattern captures."""
    code = textwrap.dedent(code)
    (tmp_path / "train.py").write_text(code)
    scores = scores_of(Source(tmp_path / "train.py", tmp_path))
    output = io.StringIO()
    log = logging.Logger("script")
    log.addHandler(handler := logging.StreamHandler(output))
    handler.setFormatter(logging.Formatter("[12:00:01] %(levelname)s - %(message)s"))
    with contextlib.redirect_stdout(output):
        exec(code, {"e": 3, "t": 0.5, "v": 0.25, "a": 0.75, "log": log})
    lines = output.getvalue().splitlines()
    return scores.metric, {
        name: [found.rstrip(",}%)") for line in lines for found in re.findall(pattern, line)]
        for name, pattern in scores.patterns.items()
    }


@pytest.mark.parametrize(
    ("code", "captured"),
    [
        ('print(f"step {e}: train loss {t}, val loss {v}")', BOTH | STEP),
        ('print("Epoch %d/%d Train Loss: %.1f Valid Loss: %.2f" % (e, 9, t, v))', BOTH | STEP),
        ('print("Epoch [{}/9] train_loss={:.1f},val_loss={x}".format(e, t, x=v))', BOTH | STEP),
        ('print("valLoss {1} trainLoss {0}".format(t, v))', BOTH),
        ('log.info("iter %d | train/loss %s | dev/loss %s", e, t, v)', BOTH | STEP),
        ('print("epoch", e, "training loss", t, "validation loss", v)', BOTH | STEP),
        ('print("train loss: " + str(t) + " val loss: " + str(v))', BOTH),
        ('train_loss, val_loss = t, v\nprint(f"{train_loss=} {val_loss=}")', BOTH),
        ('print({"epoch": e, "train_loss": t, "val_loss": v})', BOTH | STEP),
        ("import json\nprint(json.dumps(dict(step=e, train_loss=t, val_loss=v)))", BOTH | STEP),
        ('line = f"train loss {t}"\nline += f" val loss {v}"\nprint(line)', BOTH),
        ('print(f"Epoch {e}\\nTrain: loss {t}\\nVal: loss {v}")', BOTH | STEP),
        ('for part, x in [("train", t), ("val", v)]:\n print(f"{part} Loss: {x}")', BOTH),
        ('def show(name, x): print(f"[{name}] loss {x}")\nshow("train", t); show("val", v)', BOTH),
        ('print(f"epoch {e} step {7}: train loss {t} val loss {v}")', BOTH),
        ('print(f"val loss {v}")\nprint(f"best val loss {t}")', {"val/loss": ["0.25"]}),
        ('log.info(f"val loss {v}")\nlog.info(f"best val loss {t}")', {"val/loss": ["0.25"]}),
        ('print(f"Validation loss at epoch {e}: {v}")', {"val/loss": ["0.25"]} | STEP),
        ('print(f"Val loss after {e} epochs: {v}")', {"val/loss": ["0.25"]}),
        ('print(f"Resuming from epoch {e}")\nprint(f"val loss {v}")', {"val/loss": ["0.25"]}),
        (
            'for _ in [1]:\n for i in [1]:\n  print(f"step {i} val loss {v}")',
            {"val/loss": ["0.25"]},
        ),
        ('print(f"loss weight: {t}")\nprint(f"val loss {v}")', {"val/loss": ["0.25"]}),
        (
            'print(f"iter {e}: loss {t}, time {a}ms")\nprint(f"step {e}: val loss {v}")',
            {"val/loss": ["0.25"]} | STEP,
        ),
        (
            'print(f"Train Loss: {t} Acc: {v}")\nprint(f"Val Loss: {v} Acc: {a}")',
            BOTH | {"train/accuracy": ["0.25"], "val/accuracy": ["0.75"]},
        ),
        (
            'print(f"val kl loss {t} val loss {v}")',
            {"val/loss": ["0.25"], "val/kl_loss": ["0.5"]},
        ),
        (
            'def validate():\n print(f" * Loss {v} Acc@1 {t} Acc@5 {a}")\nvalidate()',
            {"val/loss": ["0.25"], "val/accuracy1": ["0.5"], "val/accuracy5": ["0.75"]},
        ),
    ],
)
def test_a_validation_loss_is_told_from_all_else_that_is_printed(tmp_path, code, captured):
    assert guess(tmp_path, code) == ("val/loss", captured)


@pytest.mark.parametrize(
    ("code", "captured"),
    [
        ('print(f"train loss {t}")', {"train/loss": ["0.5"]}),
        ('print("test loss: %.1f" % t)', {"test/loss": ["0.5"]}),
        ('log.info("Training loss = %s", t)', {"train/loss": ["0.5"]}),
        ('train_loss = t\nprint("loss", train_loss)', {"train/loss": ["0.5"]}),
        ('def test():\n print(f"Accuracy: {a}")\ntest()', {"test/accuracy": ["0.75"]}),
        (
            'print("Accuracy of the network on the %d test images: %d %%" % (10000, 54))',
            {"test/accuracy": ["54"]},
        ),
        (
            r"""
            print('Train Epoch: {} [{}/{} ({:.0f}%)]\tLoss: {:.1f}'.format(e, 64, 640, 10, t))
            print('\nTest set: Average loss: {:.2f}, Accuracy: {}/{} ({:.0f}%)\n'.format(
                v, 9871, 10000, 98.71))
            """,
            {"train/loss": ["0.5"], "test/loss": ["0.25"], "test/accuracy": ["9871/10000"]} | STEP,
        ),
    ],
)
def test_a_training_or_test_score_keeps_its_name_and_is_not_chosen(tmp_path, code, captured):
    assert guess(tmp_path, code) == (None, captured)


@pytest.mark.parametrize(
    ("code", "metric", "captured"),
    [
        ('print(f"loss {t}")', "loss", "0.5"),
        ('print("Validation accuracy: {}/{} ({}%)".format(74, 100, 74))', "val/accuracy", "74/100"),
        ('print(f"Val F1 score: {a}")', "val/f1_score", "0.75"),
        ('print(f"| valid ppl {a:8.2f} |")', "val/perplexity", "0.75"),
        ('print(f"val mIoU: {a}")', "val/miou", "0.75"),
        ('print(f"Best val AUC: {a}")', "val/best_auc", "0.75"),
    ],
)
def test_any_other_score_is_named_for_what_it_is(tmp_path, code, metric, captured):
    assert guess(tmp_path, code) == (metric, {metric: [captured]})
