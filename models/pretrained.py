"""`model: transformers`: a model of that library, for classes, values or the next token."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator import DataInfo, InputError, Prediction, Step, Task, hub
from orchestrator.task import Batch

from .pretrained_building import PADDING, build, set_padding_token, with_lora
from .pretrained_padding import Outputs, Texts, run

logger = logging.getLogger("orchestrator.models.pretrained")


class Transformers(Task):
    """`pretrained` is a folder, or a hub name with an optional `revision`. `config` changes its
    settings, or without it describes a new model, by `model_type`. `lora` holds the arguments of
    peft's `LoraConfig`.
    """

    frozen_base = True

    def __init__(
        self,
        data: DataInfo,
        pretrained: str | None = None,
        config: Mapping[str, Any] | None = None,
        lora: Mapping[str, Any] | bool | None = None,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        if data.kind != "text":
            raise InputError(f"model.name: transformers reads data.kind text, not {data.kind}.")
        self.next_token = data.next_token
        source = hub.TextModel(pretrained, revision, config or {})
        self.model, new, self._padding = build(data, source)
        self.config = self.model.config
        self._most_tokens = hub.most_tokens(self.config)
        self.model_size = getattr(self.config.get_text_config(), "hidden_size", None)
        # Not its dropout, which older versions of peft would take to mean `lora_dropout` too.
        layers = {name.partition(".")[0] for name, _ in self.model.named_parameters()}
        head = layers - {self.model.base_model_prefix}
        self._lora = None
        if lora not in (None, False):
            trained = [] if data.next_token else sorted({*head, *new})
            commit = hub.commit_of(source) or revision
            self.model, self._lora = with_lora(self.model, lora, trained, data.next_token, commit)
        # Only now, so that the head that LoRA keeps frozen beside its own is the same for any seed.
        deviation = getattr(self.config, "initializer_range", None) or 0.02
        for name, parameter in self.model.named_parameters():
            is_new = any(f".{layer}." in f".{name}" for layer in new)
            if is_new and parameter.requires_grad and parameter.ndim > 1:
                nn.init.normal_(parameter, std=deviation)
        self.train()

    def step(self, batch: Batch) -> Step:
        return self.score(self._run(batch).logits, batch)

    def predict(self, batch: Batch) -> Prediction:
        """The embedding is the mean of the last layer's states."""
        return Prediction(*self._run(batch, embed=True))

    def checkpoint_layers(self) -> Sequence[nn.ModuleList]:
        return list(_stacks(self.model))

    def parameter_groups(self) -> Sequence[Mapping[str, Any]]:
        """Biases and norms do not decay, as in that library's Trainer."""
        return [{"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0}]

    def saved_arguments(self) -> Mapping[str, Any]:
        config = json.loads(self.config.to_json_string(use_diff=False))
        config["_name_or_path"] = self.config.name_or_path
        config[PADDING] = self._padding
        return {"pretrained": None, "revision": None, "config": config, "lora": self._lora}

    def prepare_export(self, padding_token: int | None) -> str:
        """Agree with a tokenizer that pads with this token. Returns the side for it to pad on."""
        if padding_token is not None and not hub.positions_follow_padding(self.config):
            set_padding_token(self.config, padding_token)
        if self._padding == "none":
            logger.warning(
                f"Padding changes the output of a {self.config.model_type} model, so give the "
                "exported one a text at a time."
            )
        return "left" if self._padding == "left" else "right"

    @torch.no_grad()
    def use_units(
        self, names: Sequence[str], scale: Sequence[float], mean: Sequence[float]
    ) -> bool:
        """Make a regression's outputs `scale` times as large. False if `mean` cannot be added."""
        self.config.id2label = dict(enumerate(names))
        self.config.label2id = {name: index for index, name in enumerate(names)}
        layers = [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)]
        last = [layer for layer in layers if layer.out_features == len(names)][-1]
        last.weight.mul_(torch.tensor(scale)[:, None])
        if last.bias is None:
            return False
        last.bias.mul_(torch.tensor(scale)).add_(torch.tensor(mean))
        return True

    def save_pretrained(self, folder: Path, adapter: bool) -> None:
        """Save the model in that library's format. The task cannot be used afterwards."""
        if adapter and not self._lora:
            raise InputError(
                "This model has no adapter to keep apart: it was trained without lora."
            )
        lora = self._lora or {}
        plain_start = lora.get("init_lora_weights", True) in (True, False, "gaussian")
        has_biases = lora.get("bias", "none") != "none"
        if adapter and (lora.get("use_dora") or has_biases or not plain_start):
            raise InputError(
                "An adapter with DoRA, biases or a start of its own is exported merged."
            )
        self._untie_adapted_head()
        with hub.quietly():
            if adapter:
                self.model.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # an empty form
                plain = self.model.unload()
            else:
                plain = self.model.merge_and_unload() if self._lora else self.model
            plain.save_pretrained(folder)

    def _untie_adapted_head(self) -> None:
        """Merging into one of two layers that share their weight would change both."""
        head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if head is not None and (hasattr(head, "base_layer") or hasattr(embedding, "base_layer")):
            head = getattr(head, "base_layer", head)
            head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
            self.config.tie_word_embeddings = False

    def _run(self, batch: Batch, embed: bool = False) -> Outputs:
        if self._most_tokens and batch["inputs"].shape[1] > self._most_tokens:
            raise hub.too_long(self._most_tokens)
        texts = Texts(batch["inputs"], batch["lengths"], batch.get("segments"))
        return run(self.model, texts, self._padding, embed)


def _stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _stacks(child)
