"""An ordinary Lightning script. It knows nothing of the sweep."""

import argparse
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def circle(rows: int) -> DataLoader:
    points = torch.randn(rows, 2, generator=torch.Generator().manual_seed(rows))
    return DataLoader(TensorDataset(points, (points.norm(dim=1) > 1.2).long()), batch_size=50)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoints", default="checkpoints")
    args = parser.parse_args()
    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        logger=False,
        callbacks=[
            ModelCheckpoint(args.checkpoints, filename="newest", enable_version_counter=False)
        ],
    )
    newest = Path(args.checkpoints, "newest.ckpt")
    trainer.fit(
        Classifier(args.lr),
        circle(1000),
        circle(200),
        ckpt_path=newest if newest.exists() else None,
    )
