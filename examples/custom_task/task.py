"""A classifier whose embedding must also rebuild its input."""

import torch.nn.functional as F
from torch import nn

import orchestrator


class Rebuilding(orchestrator.Task):
    def __init__(self, data, width=32, rebuild_weight=0.5):
        super().__init__()
        self.rebuild_weight = rebuild_weight
        self.encoder = nn.Sequential(nn.Linear(data.input_shape[0], width), nn.GELU())
        self.classifier = nn.Linear(width, data.output_size)
        self.decoder = nn.Linear(width, data.input_shape[0])

    def step(self, batch):
        logits, embeddings = self.predict(batch)
        standard = self.score(logits, batch)  # cross-entropy and accuracy
        error = F.mse_loss(self.decoder(embeddings), batch["inputs"])
        metrics = {**standard.metrics, "rebuild_error": error}
        return orchestrator.Step(standard.loss + self.rebuild_weight * error, metrics)

    def predict(self, batch):
        embeddings = self.encoder(batch["inputs"])
        return orchestrator.Prediction(self.classifier(embeddings), embeddings)
