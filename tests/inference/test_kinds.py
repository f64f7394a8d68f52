"""Each kind of data is predicted in the user's own terms, and scored as in training."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import orchestrator
from tests.data.helpers import overlap_allowed  # noqa: F401
from tests.inference.helpers import customers, train

RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.usefixtures("overlap_allowed")


def trained(folder, rows, model="mlp", epochs=8, **data):
    """A predictor, once it has given the best validation's scores on the same rows."""
    data |= {"train": rows, "validation": rows}
    run, outcome = train(folder, model=model, data=data, train={"epochs": epochs, "batch_size": 16})
    predictor = orchestrator.load(run, None if isinstance(model, str) else model)
    scores = predictor.evaluate(rows)
    assert scores == pytest.approx({name: outcome.metrics[f"val/{name}"] for name in scores}, 1e-4)
    return predictor, scores


def test_regression_is_in_the_users_units(tmp_path):
    frame = customers()
    predictor, scores = trained(tmp_path, frame, target="bill")
    error = (predictor.predict(frame).prediction - frame.bill).abs().mean()
    assert error == pytest.approx(scores["mae"], 1e-3)
    assert error < frame.bill.std() / 4
    with pytest.raises(orchestrator.InputError, match="no embeddings"):
        predictor.predict(frame, embeddings=True)


def test_several_targets_keep_their_names(tmp_path):
    frame = customers()
    found = trained(tmp_path, frame, target=["bill", "age"], epochs=2)[0].predict(frame)
    assert found.mean().to_dict() == pytest.approx(frame[["bill", "age"]].mean().to_dict(), 0.2)


def test_a_file_without_a_header_may_lack_its_target(tmp_path):
    frame = customers()
    frame.to_csv(tmp_path / "train.csv", header=False, index=False)
    frame.drop(columns="churn").to_csv(tmp_path / "new.csv", header=False, index=False)
    predictor, _ = trained(
        tmp_path, tmp_path / "train.csv", epochs=1, target="churn", columns=[*frame]
    )
    pd.testing.assert_frame_equal(predictor.predict(tmp_path / "new.csv"), predictor.predict(frame))


def test_a_series_gives_its_next_rows(tmp_path):
    wave = pd.DataFrame({"load": 500 + 100 * np.sin(np.arange(204) / 2)})
    predictor, _ = trained(tmp_path, wave[:200], window=12, horizon=4)
    np.testing.assert_allclose(predictor.predict(wave[:200]).prediction, wave.load[200:], atol=15)


def test_arrays_are_predicted_with_their_own_labels(tmp_path):
    inputs = RANDOM.normal(size=(64, 2, 3)).astype(np.float32)
    labels = np.where(inputs[:, 0, 0] > 0, 7, 3)
    np.savez(tmp_path / "a.npz", inputs=inputs, labels=labels)
    np.savez(tmp_path / "new.npz", inputs=inputs)
    predictor, scores = trained(tmp_path, tmp_path / "a.npz")
    found = predictor.predict(tmp_path / "new.npz")
    assert (found.prediction == labels).mean() == pytest.approx(scores["accuracy"])
    assert scores["accuracy"] > 0.9


class Spelling(torch.nn.Embedding):
    def __init__(self, data):
        super().__init__(data.vocab_size, data.output_size)


def test_tokens_given_as_text_are_predicted_as_text(tmp_path):
    words = ["".join(RANDOM.choice(list("abc"), 4)) for _ in range(48)]
    frame = pd.DataFrame({"question": words, "answer": [word[::-1] for word in words]})
    predictor, scores = trained(
        tmp_path, frame, Spelling, kind="tokens", features="question", target="answer"
    )
    predictor.predict_to(frame[["question"]], tmp_path / "out.csv")
    found = "".join(pd.read_csv(tmp_path / "out.csv").prediction)
    right = np.mean([a == b for a, b in zip(found, "".join(frame.answer), strict=True)])
    assert right == pytest.approx(scores["accuracy"])


def test_each_image_is_named_beside_its_prediction(tmp_path):
    for shade, level in {"dark": 0, "light": 200}.items():
        (tmp_path / "images" / shade).mkdir(parents=True)
        for n in range(12):
            pixels = RANDOM.integers(level, level + 50, (4, 4), np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"images/{shade}/{n}.png")
    predictor, _ = trained(tmp_path, tmp_path / "images")
    for source in ("images", "images/*/1*.png", "images/light"):
        found = predictor.predict(tmp_path / source)
        assert found.prediction.tolist() == [file.split("/")[-2] for file in found.file]


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(5, 2)

    def forward(self, ids, mask):
        return (self.tokens(ids) * mask[..., None]).sum(1)


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, n):
        return {"ids": torch.tensor([n % 4, 4]), "mask": torch.tensor([1.0, 0.0]), "labels": n % 2}


def test_a_torch_dataset_with_named_inputs_is_predicted_as_it_is_scored(tmp_path):
    predictor, scores = trained(tmp_path, Sentences(), Masked)
    found = predictor.predict(Sentences())
    assert (found.prediction == np.arange(40) % 2).mean() == pytest.approx(scores["accuracy"])
