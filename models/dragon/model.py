"""Vision Dragon Hatchling (after Kosowski et al. 2025) as a task: its objectives, added up."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestrator import Artifact, DataInfo, Prediction, Step, Task
from orchestrator.task import Batch

from . import scenes
from .augment import augment as augmented
from .chance import Chance
from .encoder import Encoder
from .lejepa import Lejepa
from .pixels import Pixels, row_mean
from .recon import Recon
from .render import find_ffmpeg, render
from .saccade import Saccade
from .settings import read_settings


class VisionDragon(Task):
    """One block, applied step after step to an image's patches or to glimpses of it."""

    def __init__(
        self,
        data: DataInfo,
        *,
        objectives: str | Sequence[str] | None = None,
        hidden_size: int = 64,
        heads: int = 2,
        latent_size: int = 64,
        patch_size: int = 4,
        dropout: float = 0.0,
        steps: int = 3,
        min_steps: int | None = None,
        max_steps: int | None = None,
        backprop_steps: int = 0,
        augment: Mapping[str, Any] | bool | None = None,
        lejepa: Mapping[str, Any] | None = None,
        recon: Mapping[str, Any] | None = None,
        saccade: Mapping[str, Any] | None = None,
        artifacts: Mapping[str, Any] | bool = True,
    ) -> None:
        super().__init__()
        self.settings = settings = read_settings(
            data,
            objectives=objectives,
            hidden_size=hidden_size,
            heads=heads,
            latent_size=latent_size,
            patch_size=patch_size,
            dropout=dropout,
            steps=steps,
            min_steps=min_steps,
            max_steps=max_steps,
            backprop_steps=backprop_steps,
            augment=augment,
            lejepa=lejepa,
            recon=recon,
            saccade=saccade,
            artifacts=artifacts,
        )
        self.model_size = hidden_size
        self.couples_rows = settings.lejepa is not None
        self.ignore_label = data.ignore_label
        self.pixels = Pixels(data)
        self.network: Encoder | Saccade
        self.recon: Recon | None = None
        if settings.saccade:
            self.network = Saccade(data.input_shape, self.pixels, settings, settings.saccade)
        else:
            self.network = Encoder(data.input_shape, settings)
            if settings.recon:
                self.recon = Recon(self.network, self.pixels, settings.recon)
        self.lejepa = Lejepa(hidden_size, settings.lejepa) if settings.lejepa else None
        self.head, self.probe = (
            nn.Linear(hidden_size, data.output_size) if name in settings.objectives else None
            for name in ("supervised", "probe")
        )

    def step(self, batch: Batch) -> Step:
        if self.training and self.position.update == 0 and self.settings.artifacts:
            # A wrong path is refused now and not when built: a saved model must load anywhere.
            find_ffmpeg(self.settings.artifacts.ffmpeg)
        parts, embeddings = self._self_supervise(batch["inputs"].float())
        if self.probe is not None:
            assert embeddings is not None
            parts.append(self._probe(self.probe(embeddings.detach()), batch["labels"]))
        if self.head is not None:
            scored = self.score(self.head(embeddings), batch)
            if not parts:
                return scored
            parts.append(_as_part(scored, len(batch["inputs"])))
        return Step(
            torch.stack([part.loss for part in parts]).sum(),
            {name: value for part in parts for name, value in part.metrics.items()},
            observed=parts[-1].observed,
        )

    def predict(self, batch: Batch) -> Prediction:
        """The classifier's outputs, or for data without labels the embeddings once more."""
        embeddings = self.network.embed(batch["inputs"].float(), self.settings.max_steps)
        classifier = self.head or self.probe
        return Prediction(classifier(embeddings) if classifier else embeddings, embeddings)

    def parameter_groups(self) -> Sequence[Mapping[str, Any]]:
        if isinstance(self.network, Saccade):
            return [{"params": [self.network.policy.log_noise], "weight_decay": 0.0}]
        return []

    def checkpoint_layers(self) -> Sequence[nn.Sequential]:
        return self.network.stacks[1:] if isinstance(self.network, Encoder) else []

    @torch.no_grad()
    def artifacts(self, batch: Batch) -> Sequence[Artifact]:
        settings, depth = self.settings.artifacts, self.settings.max_steps
        if not settings or self.position.validations % settings.every or not len(batch["inputs"]):
            return []
        images = batch["inputs"][: settings.images].float()
        if isinstance(self.network, Saccade):
            return render(scenes.glimpses(self.network, images, depth), settings)
        chance = Chance(0, range(len(images)), images.device)
        views = self._views(images, chance) if self.settings.augment else None
        scene = scenes.rollout(self.network, self.recon, self.pixels, images, views, depth, chance)
        return render(scene, settings)

    def _self_supervise(self, images: Tensor) -> tuple[list[Step], Tensor | None]:
        """The objectives that need no labels, and embeddings for those that do."""
        chance, depth = self._draw(images)
        parts: list[Step] = []
        embeddings = None
        if self.lejepa or (self.settings.augment and self.training):
            views = self._views(images, chance)
            if self.training:
                images = views[:, 0]
            if self.lejepa:
                embedded = self.network.embed(views.flatten(0, 1), depth)
                embedded = embedded.unflatten(0, views.shape[:2])
                parts.append(self.lejepa(embedded, chance))
                embeddings = embedded[:, 0] if self.training else None
        if isinstance(self.network, Saccade):
            part, embeddings = self.network(images, depth, chance)
            parts.append(part)
        if self.recon:
            parts.append(self.recon(self.network, images, depth, chance))
        if embeddings is None and (self.head or self.probe):
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.head is not None):
                embeddings = self.network.embed(images, depth)
        return parts, embeddings

    def _draw(self, images: Tensor) -> tuple[Chance, int]:
        """This batch's random numbers and depth. Every validation gets the same."""
        position, settings = self.position, self.settings
        places = range(position.offset, position.offset + len(images))
        if not self.training:
            return Chance(0, places, images.device), settings.max_steps
        chance = Chance(position.seed, places, images.device)
        return chance, chance.integer("depth", settings.min_steps, settings.max_steps)

    def _views(self, images: Tensor, chance: Chance) -> Tensor:
        """[batch, views, channels, height, width]."""
        assert self.settings.augment is not None
        count = self.settings.lejepa.views if self.settings.lejepa else 1
        views = augmented(self.pixels.restore(images), count, self.settings.augment, chance)
        return self.pixels.normalize(views).unflatten(0, (len(images), count))

    def _probe(self, logits: Tensor, labels: Tensor) -> Step:
        losses = F.cross_entropy(
            logits.float(), labels, ignore_index=self.ignore_label, reduction="none"
        )
        labelled = (labels != self.ignore_label).sum()
        sums = {
            "probe_loss": losses.detach().sum(),
            "probe_acc": (logits.argmax(1) == labels).sum(),
        }
        means = {name: (total / labelled.clamp(min=1), labelled) for name, total in sums.items()}
        return Step(row_mean(losses), means)


def _as_part(scored: Step, rows: int) -> Step:
    """The supervised step as one term of a loss that is a mean over rows."""
    count = rows if scored.count is None else scored.count
    metrics = {**scored.metrics, "supervised_loss": scored.loss.detach()}
    counted = {k: v if isinstance(v, tuple) else (v, count) for k, v in metrics.items()}
    return dataclasses.replace(scored, loss=scored.loss * count / max(rows, 1), metrics=counted)
