"""An ordinary script that takes its settings from a file. It knows nothing of the sweep."""

import argparse
import tempfile
import tomllib
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--config", type=Path, required=True)
config = tomllib.loads(parser.parse_args().config.read_text())

# Made once, as a download would be: points inside and outside a circle.
file = Path(config["data_dir"], "points.npy")
if not file.exists():
    file.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
        np.save(partial, np.random.default_rng(0).normal(size=(1200, 2)))
    Path(partial.name).replace(file)  # Another run never sees half a file.
points = np.load(file)
labels = np.linalg.norm(points, axis=1) > 1.2
features = np.column_stack([points**2, np.ones(len(points))])

weights, velocity = np.zeros(3), np.zeros(3)
for epoch in range(1, config["epochs"] + 1):
    for rows in np.split(np.arange(1000), 20):
        errors = 1 / (1 + np.exp(-features[rows] @ weights)) - labels[rows]
        velocity = config["optimizer"]["momentum"] * velocity + errors @ features[rows] / len(rows)
        weights -= config["optimizer"]["learning_rate"] * velocity
    np.save("weights.npy", weights)

    logits = features[1000:] @ weights
    loss = np.mean(np.logaddexp(0, logits) - labels[1000:] * logits)
    correct = np.sum((logits > 0) == labels[1000:])
    print(f"Epoch {epoch} | Validation loss: {loss:.5f}, accuracy: {correct}/{len(logits)}")
