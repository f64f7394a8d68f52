"""FastGRNN with 32 hidden units on the USPS digits. The target is a test accuracy of 0.945."""

from pathlib import Path

from training import train

PUBLISHED_ACCURACY = 0.9347  # EdgeML's example, of the same size


def run(data: Path, out: Path) -> dict[str, float]:
    files = {split: data / "usps" / f"{split}.npz" for split in ("train", "test")}
    metrics = train("usps", files, out)
    return {
        "accuracy": metrics["test/accuracy"],
        "published_accuracy": PUBLISHED_ACCURACY,
        "rows": int(metrics["test/rows"]),
    }
