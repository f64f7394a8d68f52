"""The selective SSM on ETTh1, 96 hours ahead. The target is a test MSE of at most 0.39."""

from pathlib import Path

from training import train

PUBLISHED_MSE = 0.375  # PatchTST, DLinear


def run(data: Path, out: Path) -> dict[str, float]:
    metrics = train("etth1", {"train": data / "ett" / "ETTh1.csv"}, out)
    return {
        "mse": metrics["test/mse"],
        "mae": metrics["test/mae"],
        "published_mse": PUBLISHED_MSE,
        "validation_mse": metrics["val/mse"],
        "windows": int(metrics["test/rows"]),
    }
