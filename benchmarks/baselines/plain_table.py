"""What a user would write with pandas and torch in place of each command on a table.

    python plain_table.py init|check|train|evaluate|predict|export DATA.csv MODEL.pt

It imports nothing of ours, and imports torch only where the job needs it.
"""

import sys
from typing import Any

import pandas as pd

TARGET = "label"
WIDTH, LAYERS = 128, 2
BATCH = 256


def encode(frame: pd.DataFrame, saved: dict[str, Any]) -> Any:
    import torch

    numbers = (frame[saved["mean"].index] - saved["mean"]) / saved["std"]
    one_hot = pd.get_dummies(frame[saved["categorical"]])
    one_hot = one_hot.reindex(columns=saved["one_hot"], fill_value=False)
    return torch.tensor(pd.concat([numbers.fillna(0), one_hot], axis=1).to_numpy("float32"))


def labels_of(frame: pd.DataFrame, saved: dict[str, Any]) -> Any:
    import torch

    return torch.tensor(pd.Categorical(frame[TARGET], saved["classes"]).codes).long()


def train(frame: pd.DataFrame, most_updates: int | None = None) -> dict[str, Any]:
    """Train for one epoch, and score a fifth of the rows that is held out."""
    import torch
    from torch import nn

    features = frame.drop(columns=TARGET)
    numbers = features.select_dtypes("number")
    categorical = [name for name in features if name not in numbers]
    saved = {
        "mean": numbers.mean(),
        "std": numbers.std(),
        "categorical": categorical,
        "one_hot": pd.get_dummies(features[categorical]).columns,
        "classes": sorted(frame[TARGET].unique()),
    }
    inputs, labels = encode(frame, saved), labels_of(frame, saved)
    order = torch.randperm(len(frame))
    held_out, training = order[: len(order) // 5], order[len(order) // 5 :]

    layers: list[nn.Module] = []
    width = inputs.shape[1]
    for _ in range(LAYERS):
        layers += [nn.Linear(width, WIDTH), nn.ReLU()]
        width = WIDTH
    model = nn.Sequential(*layers, nn.Linear(width, len(saved["classes"])))
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in training.split(BATCH)[:most_updates]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        print(nn.functional.cross_entropy(model(inputs[held_out]), labels[held_out]))
    return {**saved, "model": model.eval()}


def logits_of(frame: pd.DataFrame, saved: dict[str, Any]) -> Any:
    import torch

    with torch.no_grad():
        return torch.cat([saved["model"](rows) for rows in encode(frame, saved).split(8192)])


def predict(frame: pd.DataFrame, saved: dict[str, Any]) -> pd.DataFrame:
    probabilities = logits_of(frame, saved).softmax(1).numpy()
    answer = pd.DataFrame(probabilities, columns=saved["classes"])
    answer.insert(0, "prediction", pd.Index(saved["classes"])[probabilities.argmax(1)])
    return answer


def evaluate(frame: pd.DataFrame, saved: dict[str, Any]) -> dict[str, float]:
    import torch

    logits, labels = logits_of(frame, saved), labels_of(frame, saved)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    return {"loss": loss.item(), "accuracy": (logits.argmax(1) == labels).float().mean().item()}


def main(job: str, data: str, model_file: str) -> None:
    frame = pd.read_csv(data)
    if job == "init":
        print(frame.dtypes, frame[TARGET].value_counts())
        return

    import torch

    if job == "check":
        train(frame, most_updates=1)
        return
    if job == "train":
        torch.save(train(frame), model_file)
        return
    saved = torch.load(model_file, weights_only=False)
    if job == "evaluate":
        print(evaluate(frame, saved))
    elif job == "predict":
        predict(frame, saved).to_csv("plain-predictions.csv", index=False)
    else:
        example = (encode(frame.head(3), saved),)
        torch.onnx.export(saved["model"], example, "plain.onnx", dynamic_shapes=[{0: "batch"}])


if __name__ == "__main__":
    main(*sys.argv[1:])
