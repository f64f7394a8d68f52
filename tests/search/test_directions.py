"""No metric's direction is guessed."""

import json
import math
from pathlib import Path

import pytest
import yaml

from orchestrator.cli.main import run
from orchestrator.config.direction import infer_mode
from orchestrator.config.resolved import objectives_of
from orchestrator.config.sweep import AshaConfig
from orchestrator.jobs.preflight import preflight
from orchestrator.search.asha import Asha
from tests.runs.record import experiment_of

HIGHER = """
val/dice Dice mDice val_dice_coef meanIoU mIoU miou val/top1 Top-5 acc@1 top1Acc valacc BLEU
bleu4 rougeL rouge_l rouge2_fmeasure reward episode_return eval/returns ep_reward_mean mAP
mAP50-95 AP75 ndcg@10 recall@20 hits@10 pass@1 PSNR ms_ssim ELBO log_likelihood eval_f1 macroF1
F1Score roc_auc exact_match r2_score explained_variance weighted_f1 eval_matthews_correlation
DSC ep_rew_mean cosine_similarity mean_reciprocal_rank top1-acc f1-score
"""
LOWER = """
val/loss valLoss val_losses dice_loss DiceLoss iou_loss error_rate top-5_error top1_err FID WER
eval_cer perplexity val_ppl lpips RMSE mean_absolute_error crossEntropy negative_log_likelihood
neg_elbo bits_per_byte hausdorff95 model/parameters loss_dice loss_iou var_loss diff_loss HD95
chamfer_distance
"""
UNKNOWN = """
score val/objective quality loss_accuracy error_f1 accuracy_drop loss_scale acc_std
neg_mean_squared_error one_minus_dice time_to_accuracy psnr_fid glossy value mapping
1-dice val/1-auc dice_distance jaccard_distance brier_skill_score top5_miss_rate error_free_rate
accuracy_degradation steps_until_acc90 loss_diff neg_loss distance
"""

SCRIPT = """
from orchestrator import trial
for value in (0.5, 0.9, 0.1):
    trial.report({NAME: value})
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(metric):
        Path("fit.py").write_text(SCRIPT.replace("NAME", repr(metric)))
        Path("e.yaml").write_text(f"run: fit.py\ntracking: false\nsweep: {{metric: {metric}}}\n")
        return ["train", "e.yaml", "--in-process", "--out", "run"]

    return write


def best():
    return json.loads(Path("run/result.json").read_text())["best"]["metrics"]


@pytest.mark.parametrize(
    ("text", "mode"),
    [(HIGHER, "max"), (LOWER, "min"), (UNKNOWN, None)],
    ids=["max", "min", "neither"],
)
def test_common_names_are_known_in_their_usual_spellings(text, mode):
    names = text.split()
    assert {name: infer_mode(name) for name in names} == dict.fromkeys(names, mode)


def test_the_highest_dice_wins(script):
    assert run(script("val/dice")) == 0
    assert best() == {"val/dice": 0.9}


def test_an_unknown_name_is_refused_until_its_mode_is_given(script, capsys):
    command = script("val/quality")
    assert run(command) == 2 and not Path("run").exists()
    assert "Set sweep.mode to min or max: the name 'val/quality'" in capsys.readouterr().err
    assert run([*command, "sweep.mode=max"]) == 0
    assert best() == {"val/quality": 0.9}


def test_a_stored_job_keeps_the_direction_that_it_began_with(script, monkeypatch):
    command = script("val/dice")
    with monkeypatch.context() as earlier:
        for module in ("config.direction", "config.resolved", "jobs.directions"):
            earlier.setattr(f"orchestrator.{module}.infer_mode", lambda _: "min")
        assert run(command) == 0
    assert run(["resume", "run", "--in-process"]) == run([*command, "--resume"]) == 0
    assert best() == {"val/dice": 0.1}
    assert yaml.safe_load(Path("run/experiment.yaml").read_text())["sweep"]["mode"] == "min"


@pytest.mark.parametrize(
    ("command", "overrides", "key"),
    [
        ("train", ["train.metric=val/odd", "schedule=plateau"], "train.mode"),
        ("sweep", ["sweep.metric=[val/loss, val/odd]"], "sweep.mode"),
    ],
)
def test_our_loop_refuses_it_too(tmp_path, monkeypatch, capsys, command, overrides, key):
    monkeypatch.chdir(tmp_path)
    Path("e.yaml").write_text(
        "model: mlp\ndata: {train: builtin:digits}\ntrain: {metrics: [{name: f1, as: odd}]}"
    )
    assert run([command, "e.yaml", *overrides]) == 2
    assert f"Set {key} to min or max" in capsys.readouterr().err


def test_a_metric_class_says_which_way_is_better():
    metrics = [
        {"name": "torchmetrics:F1Score", "as": "one"},
        {"name": "torchmetrics.classification:MulticlassHammingDistance", "as": "other"},
    ]
    given = experiment_of(
        train={"metrics": metrics, "metric": "val/one"}, sweep={"metric": ["val/other", "val/one"]}
    )
    assert preflight(given, "train", data=False).train.direction == "max"
    settled = preflight(given, "sweep", data=False)
    assert objectives_of(settled, "sweep") == {"val/other": "min", "val/one": "max"}


def test_init_names_a_printed_score_for_what_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fit.py").write_text("for epoch in range(3):\n    print(f'Val Dice: {epoch / 4}')\n")
    assert run(["init", "fit.py", "-o", "e.yaml"]) == 0
    assert run(["train", "e.yaml", "tracking=false", "--in-process", "--out", "run"]) == 0
    assert best() == {"val/dice": 0.5}


@pytest.mark.parametrize("second", [{"val/fid": math.nan}, {"val/fid": -math.inf}, {}])
def test_a_second_metric_without_a_value_spares_no_trial(second):
    objectives = {"val/accuracy": "max", "val/fid": "min"}
    asha, verdicts = Asha(AshaConfig(grace=1), objectives, {}), []
    for number, scores in enumerate([{"val/accuracy": 0.9, "val/fid": 5}, second]):
        result = {"val/accuracy": 0.1, "training_iteration": 1} | scores
        verdicts.append(asha.lets_continue(str(number), result))
    assert verdicts == [True, False]


def test_a_second_metric_that_turns_nan_does_not_keep_its_earlier_value(script):
    command = script("[val/loss, val/fid]")
    Path("fit.py").write_text(
        "from orchestrator import trial\nfor loss, fid in [(2, 5), (1, float('nan'))]:\n"
        "    trial.report({'val/fid': fid})\n    trial.report({'val/loss': loss})\n"
    )
    assert run(command) == 0
    assert best() == {"val/loss": 1}
