import json
import math
import shutil

import mlflow
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run as command
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder
from orchestrator.training.build import build_task
from tests.text.helpers import VOCABULARY, reviews
from tests.training.helpers import Recorder, assert_same, checkpoints, contents, run, saved

NEW = reviews(30, seed=1)
TEXTS = NEW["review"].tolist()


def settings(pretrained, frame=None, model=(), data=(), lr=0.02, **train):
    """LoRA on the reviews, unless `model` says otherwise."""
    model = {"name": "transformers", "pretrained": pretrained, "lora": {"r": 4}, **dict(model)}
    frame = reviews() if frame is None else frame
    data = {"train": frame, **({"target": "label"} if "label" in frame else {}), **dict(data)}
    train = {"epochs": 2, "batch_size": 16, **train}
    return Experiment.from_dict(
        {"model": model, "data": data, "train": train, "optimizer": {"lr": lr}}
    )


def opened(experiment, path):
    return prepare(experiment, Folder.at(path / "cache"), engine="local").open()


def trained(experiment, path, name="run"):
    return run(experiment, opened(experiment, path), path / name)[0]


def logits_of(model, folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return model.eval()(**tokens).logits


@pytest.mark.parametrize("family, lora", [("bert", {"r": 4}), ("gpt2", True), ("bert", None)])
def test_a_classifier_needs_no_source_and_the_library_opens_its_export(
    family, lora, request, tmp_path
):
    base = shutil.copytree(request.getfixturevalue(family), tmp_path / "base")
    experiment = settings(str(base), model={"lora": lora}, lr=0.02 if lora else 2e-3, epochs=12)
    assert trained(experiment, tmp_path).metrics["val/accuracy"] > 0.9
    hidden = base.rename(tmp_path / "hidden")
    predictor = orchestrator.load(tmp_path / "run")
    ours = predictor.predict(TEXTS, embeddings=True)
    assert predictor.evaluate(NEW)["accuracy"] == pytest.approx(
        (ours["prediction"] == NEW["label"]).mean()
    )
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "merged")
    auto = transformers.AutoModelForSequenceClassification
    models = {"merged": auto.from_pretrained(tmp_path / "merged")}
    if lora:
        orchestrator.export(tmp_path / "run", "transformers", tmp_path / "apart", adapter=True)
        hidden.rename(base)
        models["apart"] = auto.from_pretrained(tmp_path / "apart")
        by_peft = peft.PeftModel.from_pretrained(
            auto.from_pretrained(base, config=models["merged"].config), tmp_path / "apart"
        )
        torch.testing.assert_close(
            logits_of(by_peft, tmp_path / "apart"), logits_of(models["apart"], tmp_path / "apart")
        )
    for name, model in models.items():
        theirs = logits_of(model, tmp_path / name).softmax(1)
        columns = [f"probability_{model.config.id2label[n]}" for n in range(3)]
        np.testing.assert_allclose(ours[columns], theirs, atol=1e-4)


def test_an_exported_regression_answers_in_the_targets_units(bert, tmp_path):
    frame = reviews()
    frame["label"] = frame["label"].map({"bad": 100.5, "mixed": 200.5, "good": 300.5})
    trained(settings(bert, frame), tmp_path)
    ours = orchestrator.load(tmp_path / "run").predict(TEXTS)["prediction"]
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    np.testing.assert_allclose(logits_of(model, tmp_path / "out")[:, 0], ours, rtol=1e-4)


def test_a_language_model_has_the_librarys_own_loss_and_next_token(gpt2, tmp_path):
    experiment = settings(gpt2, reviews()[["review"]], data={"validation": NEW[["review"]]})
    metrics = trained(experiment, tmp_path).metrics
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    stream = torch.tensor([VOCABULARY.index(w) for text in TEXTS for w in [*text.split(), "[SEP]"]])
    rows = [row[None] for row in stream.split(24) if len(row) > 1]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    expected = total / sum(row.numel() - 1 for row in rows)
    assert metrics["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert metrics["val/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    ours = orchestrator.load(tmp_path / "run").predict(["the film was", "a"])
    chance, token = model(torch.tensor([[10]])).logits[0, -1].softmax(0).max(0)
    assert ours.iloc[1].tolist() == [VOCABULARY[token], pytest.approx(chance.item(), rel=1e-4)]


def test_the_ssm_learns_to_predict_bytes(tmp_path):
    data = {"train": reviews()[["review"]], "max_length": 32}
    given = {"model": "ssm", "data": data, "train": {"epochs": 6}, "optimizer": {"lr": 0.02}}
    assert trained(Experiment.from_dict(given), tmp_path).metrics["val/perplexity"] < 8


def test_a_process_reads_the_base_once_and_its_trials_do_not_see_each_other(
    bert, tmp_path, monkeypatch
):
    base, reads = str(shutil.copytree(bert, tmp_path / "base")), []
    auto = transformers.AutoModelForSequenceClassification
    read = auto.from_pretrained
    monkeypatch.setattr(auto, "from_pretrained", lambda *a, **k: reads.append(1) or read(*a, **k))
    trained(settings(base), tmp_path, "first")
    trained(settings(base, model={"lora": None}), tmp_path, "full")
    trained(settings(base)._with({"seed": 1}), tmp_path, "seed")
    trained(settings(base, gradient_checkpointing=1), tmp_path, "again")
    assert len(reads) == 1
    assert_same(saved(tmp_path / "again"), saved(tmp_path / "first"), 1e-6)
    assert contents(tmp_path / "seed" / "frozen") == contents(tmp_path / "first" / "frozen")
    kept = [
        *saved(tmp_path / "first"),
        *load_file(checkpoints(tmp_path / "first")[-1] / "state.safetensors"),
    ]
    assert all("lora_" in n or "modules_to_save" in n for n in kept if n.startswith("model"))


def test_lora_resumes_exactly_and_trains_alike_under_fsdp(bert, pool, tmp_path):
    steady = {"config": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}}
    experiment = settings(bert, model=steady, batch_size=19)._with({"optimizer.name": "sgd"})
    data = opened(experiment, tmp_path)
    whole, _ = run(experiment, data, tmp_path / "whole")
    run(experiment, data, tmp_path / "part", Recorder(interrupt_after=8))
    assert run(experiment, data, tmp_path / "part")[0] == whole
    sharded = experiment._with({"scaling.strategy": "fsdp", "train.gradient_checkpointing": 1})
    pool(2, run, sharded, data, tmp_path / "fsdp", Recorder(pause_at=6))
    pool(2, run, sharded, data, tmp_path / "fsdp")
    assert_same(saved(tmp_path / "fsdp"), saved(tmp_path / "whole"))


@pytest.mark.parametrize(
    "model, message",
    [
        ({"lora": {"rank": 4}}, "model.lora.rank is no setting"),
        ({"lora": {"target_modules": ["nothing"]}}, "model.lora: .*target_modules"),
        ({"config": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"config": {"intermediate_size": 8}}, "has no weights that fit"),
        ({"pretrained": None}, "model.pretrained is missing"),
    ],
)
def test_a_mistake_gets_one_line(model, message, bert, tmp_path):
    with pytest.raises(InputError, match=message) as caught:
        trained(settings(bert, model=model), tmp_path)
    assert "\n" not in str(caught.value)


def test_the_custom_code_of_a_model_is_neither_offered_nor_run(tmp_path, monkeypatch):
    folder, ran = tmp_path / "custom", tmp_path / "ran"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "x", "auto_map": {"AutoConfig": "own.C"}}')
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()")
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(InputError, match="custom code"):
        trained(settings(str(folder)), tmp_path)
    assert not ran.exists()


def test_lora_trains_in_full_only_the_layers_of_the_head_that_have_weights(bert, tmp_path):
    experiment = settings(bert)
    task = build_task(experiment.model, opened(experiment, tmp_path).info)
    assert "dropout" not in task.saved_arguments()["lora"]["modules_to_save"]
    assert "classifier" in task.saved_arguments()["lora"]["modules_to_save"]


def test_texts_may_come_in_any_usual_form(bert, tmp_path):
    trained(settings(bert, epochs=1), tmp_path)
    predictor = orchestrator.load(tmp_path / "run")
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS) + "\n")
    expected = predictor.predict(NEW)
    records = NEW.to_dict("records")
    for given in (
        NEW["review"],
        np.array(TEXTS),
        records,
        {"review": TEXTS},
        tmp_path / "lines.txt",
    ):
        pd.testing.assert_frame_equal(predictor.predict(given), expected)
    assert len(predictor.predict({"review": "fine"})) == 1
    assert len(predictor.predict(["fine", float("nan"), 3])) == 3
    with pytest.raises(InputError, match="in a list"):
        predictor.predict("fine " * 99)


def test_a_decoders_export_pads_with_its_tokenizers_token(gpt2, bert, tmp_path):
    trained(settings(gpt2, data={"tokenizer": bert}), tmp_path)
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "out", adapter=True)
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "merged")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert model.config.pad_token_id == VOCABULARY.index("[PAD]")
    with pytest.raises(InputError, match="holds an adapter"):
        trained(settings(str(tmp_path / "out")), tmp_path, "again")


def test_an_adapter_on_a_tied_head_merges_and_a_prompt_has_no_end_token(gpt2, bert, tmp_path):
    lora = {"lora": {"target_modules": ["c_attn", "lm_head"]}}
    trained(settings(gpt2, reviews()[["review"]], lora, {"tokenizer": bert}), tmp_path)
    ours = orchestrator.load(tmp_path / "run").predict(["a"])
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    chance = model(torch.tensor([[2, 10]])).logits[0, -1].softmax(0).max()
    assert ours["probability"][0] == pytest.approx(chance.item(), rel=1e-4)


def test_an_encoder_is_no_language_model(bert, tmp_path):
    with pytest.raises(InputError, match="no causal language model"):
        trained(settings(bert, reviews()[["review"]]), tmp_path)


def test_commands_take_a_csv_of_texts_to_a_served_classifier(
    bert, tmp_path, monkeypatch, empty_mlflow_store
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bert, "bert")
    uri = f"sqlite:///{shutil.copy(empty_mlflow_store, tmp_path / 'mlflow.db')}"
    reviews(300).to_csv("reviews.csv", index=False)
    NEW[["review"]].to_csv("new.csv", index=False)
    for line in (
        "init reviews.csv --target label model.pretrained=bert train.epochs=12",
        f"sweep experiment.yaml --out run --in-process sweep.trials=3 tracking.uri={uri}",
        "predict run new.csv -o out.csv",
        "export run --format mlflow -o served",
    ):
        assert command(line.split()) == 0, line
    predicted = pd.read_csv("out.csv")["prediction"]
    assert (predicted == NEW["label"]).mean() > 0.9
    frozen = json.loads((tmp_path / "run/best/model.json").read_text())["frozen"]
    assert {file.stem for file in tmp_path.glob("run/**/frozen/*")} == set(frozen.values())
    logged = tmp_path.rglob("artifacts/frozen/*")
    assert sorted(file.stem for file in logged) == sorted(set(frozen.values()))
    shutil.rmtree("bert")
    shutil.rmtree("run")
    served = mlflow.pyfunc.load_model("served")
    for request in (NEW[["review"]], TEXTS, {"review": TEXTS}, np.array(TEXTS)):
        assert served.predict(request)["prediction"].tolist() == predicted.tolist()
    assert "peft==" in (tmp_path / "served" / "requirements.txt").read_text()
