"""A script that goes on from its own checkpoint, and so can be paused."""

import argparse

import torch
import torch.nn.functional as F

from orchestrator import trial

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=9)
args = parser.parse_args()

# Points inside and outside a circle.
points = torch.randn(1200, 2, generator=torch.Generator().manual_seed(0))
labels = (points.norm(dim=1) > 1.2).long()

model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), args.lr)

checkpoint, done = trial.folder / "checkpoint.pt", 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["epoch"]
    for group in optimizer.param_groups:  # Under PBT the checkpoint has another trial's rate.
        group["lr"] = args.lr

for epoch in range(done + 1, args.epochs + 1):
    for rows in torch.randperm(1000, generator=torch.Generator().manual_seed(epoch)).split(50):
        optimizer.zero_grad()
        F.cross_entropy(model(points[rows]), labels[rows]).backward()
        optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, checkpoint.with_suffix(".tmp"))
    checkpoint.with_suffix(".tmp").replace(checkpoint)  # A kill then leaves no half of one.
    with torch.no_grad():
        trial.report({"val/loss": F.cross_entropy(model(points[1000:]), labels[1000:])}, step=epoch)
