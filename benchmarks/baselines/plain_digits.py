"""The digits MLP as a plain script, which saves and logs nothing."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
inputs = ((pixels - pixels.mean(0)) / pixels.std(0).clamp(min=1e-6)).float()
held, kept = torch.randperm(len(labels)).split([359, len(labels) - 359])
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
for _ in range(10):
    for rows in kept[torch.randperm(len(kept))].split(32):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        print(F.cross_entropy(model(inputs[held]), labels[held]).item())
