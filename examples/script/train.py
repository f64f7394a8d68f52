"""An ordinary training script. It knows nothing of the sweep."""

import argparse

import torch
import torch.nn.functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--save-to", help="a file for the weights")
args = parser.parse_args()

# Points inside and outside a circle.
points = torch.randn(1200, 2, generator=torch.Generator().manual_seed(0))
labels = (points.norm(dim=1) > 1.2).long()

model = torch.nn.Sequential(
    torch.nn.Linear(2, args.width), torch.nn.ReLU(), torch.nn.Linear(args.width, 2)
)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
for epoch in range(1, args.epochs + 1):
    for rows in torch.randperm(1000).split(50):
        optimizer.zero_grad()
        F.cross_entropy(model(points[rows]), labels[rows]).backward()
        optimizer.step()
    if args.save_to:
        torch.save(model.state_dict(), args.save_to)
    with torch.no_grad():
        print(
            f"epoch {epoch}: valid loss {F.cross_entropy(model(points[1000:]), labels[1000:]):.5f}"
        )
