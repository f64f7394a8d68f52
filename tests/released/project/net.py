"""A user's task. Its loss depends on random numbers and on a state that is no weight."""

import torch
from layers import Jitter
from torch import nn

import orchestrator


class Net(orchestrator.Task):
    def __init__(self, data, width):
        super().__init__()
        self.encoder = nn.Sequential(Jitter(), nn.Linear(data.input_shape[0], width), nn.Tanh())
        self.head = nn.Linear(width, data.output_size)
        self.centre = torch.zeros(width)

    def step(self, batch):
        logits, embeddings = self.predict(batch)
        standard = self.score(logits, batch)
        if not self.training:
            return standard
        self.centre = torch.lerp(self.centre, embeddings.detach().mean(0), 0.1)
        spread = (embeddings - self.centre).square().mean()
        return orchestrator.Step(standard.loss + spread, standard.metrics)

    def predict(self, batch):
        embeddings = self.encoder(batch["inputs"])
        return orchestrator.Prediction(self.head(embeddings), embeddings)

    def training_state(self):
        return {"centre": self.centre}

    def load_training_state(self, states):
        self.centre = states[0]["centre"]
