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
from .draws import Draws, draw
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
        images = batch["inputs"].float()
        parts, embeddings = self._self_supervise(images, self._prepare(images))
        if self.probe is not None:
            assert embeddings is not None
            parts.append(self._probe(self.probe(embeddings.detach()), batch["labels"]))
        if self.head is not None:
            scored = self.score(self.head(embeddings), batch)
            if not parts:
                return scored
            parts.append(_as_part(scored, len(images)))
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
        return list(self.network.stacks.values()) if isinstance(self.network, Encoder) else []

    @torch.no_grad()
    def artifacts(self, batch: Batch) -> Sequence[Artifact]:
        settings, depth = self.settings.artifacts, self.settings.max_steps
        if not settings or self.position.validations % settings.every or not len(batch["inputs"]):
            return []
        images = batch["inputs"][: settings.images].float()
        if isinstance(self.network, Saccade):
            return render(scenes.glimpses(self.network, images, depth), settings)
        draws = draw(self.settings, images, seed=None)
        views = self._views(images, draws) if self.settings.augment else None
        scene = scenes.rollout(self.network, self.recon, self.pixels, images, views, draws)
        return render(scene, settings)

    # Kept from the compiler, which would otherwise start again for each update's position.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(self, images: Tensor) -> Draws:
        position, settings = self.position, self.settings
        if self.training and position.update == 0 and settings.artifacts:
            # A wrong path is refused now and not when built: a saved model must load anywhere.
            find_ffmpeg(settings.artifacts.ffmpeg)
        return draw(settings, images, position.seed if self.training else None, position.offset)

    def _self_supervise(self, images: Tensor, draws: Draws) -> tuple[list[Step], Tensor | None]:
        """The objectives that need no labels, and embeddings for those that do."""
        parts: list[Step] = []
        embeddings = None
        if self.lejepa or (self.settings.augment and self.training):
            views = self._views(images, draws)
            if self.training:
                images = views[:, 0]
            if self.lejepa:
                embedded = self.network.embed(views.flatten(0, 1), draws.depth)
                embedded = embedded.unflatten(0, views.shape[:2])
                parts.append(self.lejepa(embedded, draws.directions))
                embeddings = embedded[:, 0] if self.training else None
        if isinstance(self.network, Saccade):
            part, embeddings = self.network(images, draws)
            parts.append(part)
        if self.recon:
            parts.append(self.recon(self.network, images, draws))
        if embeddings is None and (self.head or self.probe):
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.head is not None):
                embeddings = self.network.embed(images, draws.depth)
        return parts, embeddings

    def _views(self, images: Tensor, draws: Draws) -> Tensor:
        """[batch, views, channels, height, width]."""
        assert self.settings.augment is not None
        views = augmented(self.pixels.restore(images), self.settings.augment, draws.views)
        return self.pixels.normalize(views)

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
