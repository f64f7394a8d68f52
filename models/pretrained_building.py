"""Building a model of the transformers library, and giving it a LoRA adapter."""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from orchestrator import DataInfo, InputError, hub
from orchestrator.errors import some, suggest

from .pretrained_padding import Padding, choose_padding, no_causal_model

hub.require_extra("model: transformers", "transformers", "peft")

_SHORT_NAMES = {"alpha": "lora_alpha", "dropout": "lora_dropout"}
_REFUSED = {
    "reformer": "hashes its tokens at random, in chunks of a fixed length",
    "mra": "attends in blocks of a fixed length, and only with a CUDA kernel of its own",
}
PADDING = "orchestrator_padding"
"""This key of a saved model's configuration says how its batches are padded."""


class Built(NamedTuple):
    model: Any
    new_layers: list[str]
    """The pretrained model has no weights for these layers."""
    padding: Padding


def build(data: DataInfo, source: hub.TextModel) -> Built:
    if not isinstance(source.changes, Mapping) or not isinstance(source.pretrained, str | None):
        raise InputError("model.pretrained should be text, and model.config a mapping.")
    config = _config(data, source)
    is_trained = "_name_or_path" in source.changes and not source.pretrained
    if not is_trained:
        _refuse_misfit(config, data)
    if source.pretrained:
        version = hub.version_of(source.pretrained) or hub.commit_of(source)
        key = json.dumps([*source[:2], config.to_json_string(), data.next_token])
        read = _read(_CacheKey(key, version, source, config, data.next_token))
        return read._replace(model=copy.deepcopy(read.model))
    try:
        with hub.quietly():
            auto = _auto_class(data.next_token)
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except ValueError as error:
        raise InputError(f"model.config: {str(error).splitlines()[0]}") from None
    known = source.changes.get(PADDING, "right" if is_trained and data.next_token else None)
    return Built(model, [], known or choose_padding(model, data.next_token))


def _refuse_misfit(config: Any, data: DataInfo) -> None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    if reason := _REFUSED.get(config.model_type):
        raise InputError(
            f"model: a {config.model_type} model {reason}, so a text's output would depend on its "
            "batch. Choose another architecture."
        )
    is_decoder = getattr(config, "is_decoder", False)
    sees_ahead = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    if data.next_token and (sees_ahead or config.is_encoder_decoder):
        raise no_causal_model(config)
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and (data.vocab_size or 0) > size:
        raise InputError(f"data.tokenizer has {data.vocab_size:,} tokens, the model only {size:,}.")


def with_lora(
    model: Any, given: Any, trained: Sequence[str], causal: bool, revision: str | None
) -> tuple[Any, Any]:
    """`trained` are the layers that train in full. Also returns all the adapter's settings.

    An exported adapter names the `revision` of its base.
    """
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    if given is not True and not isinstance(given, Mapping):
        raise InputError(f"model.lora should be true or a mapping such as {{r: 8}}, not {given!r}.")
    named: Mapping[str, Any] = {} if given is True else given
    settings = {_SHORT_NAMES.get(key, key): value for key, value in named.items()}
    known = [field.name for field in dataclasses.fields(peft.LoraConfig) if field.init]
    for key in settings:
        if key not in known:
            raise InputError(f"model.lora.{key} is no setting of LoRA. {suggest(key, known)}")
    settings.setdefault("target_modules", USUAL_TARGETS.get(model.config.model_type, "all-linear"))
    more = settings.get("modules_to_save") or []
    if isinstance(more, str):
        more = [more]
    settings["modules_to_save"] = sorted({*trained, *more})
    settings.setdefault("revision", revision)
    settings["task_type"] = "CAUSAL_LM" if causal else "SEQ_CLS"
    try:
        with hub.quietly():
            return peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings))), settings
    except (TypeError, ValueError) as error:
        raise InputError(f"model.lora: {str(error).splitlines()[0]}") from None


def set_padding_token(config: Any, token: int) -> None:
    """Some models look for it in their `text_config`, and some beside that."""
    config.pad_token_id = config.get_text_config().pad_token_id = token


def _config(data: DataInfo, source: hub.TextModel) -> Any:
    head: dict[str, Any] = {}
    if not data.next_token:
        names = [str(name) for name in data.classes or range(data.output_size)]
        head["id2label"] = dict(enumerate(names))
        head["label2id"] = {name: index for index, name in enumerate(names)}
        head["problem_type"] = "single_label_classification" if data.classes else "regression"
    changes = {key: value for key, value in source.changes.items() if key != PADDING}
    config = source._replace(changes=changes).config(data.vocab_size, **head)
    set_padding_token(config, _padding_token(config, data, changes))
    if config.model_type == "t5" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id  # A new T5 has none.
    if getattr(config, "attention_type", None) == "block_sparse":
        if changes.get("attention_type") and "transformers_version" not in changes:
            raise InputError(
                "model.config.attention_type: with block_sparse a text's output depends on the "
                "width of its batch. Use original_full."
            )
        config.attention_type = "original_full"  # As BigBird itself does after a narrow batch.
    return config


def _padding_token(config: Any, data: DataInfo, changes: Mapping[str, Any]) -> int:
    """A decoder classifies the last token that is not this one, so it is the tokenizer's."""
    text_config = config.get_text_config()
    choices = [getattr(own, "pad_token_id", None) for own in (text_config, config)]
    if not (data.next_token or "pad_token_id" in changes or hub.positions_follow_padding(config)):
        choices.insert(0, data.padding_token)
    size = getattr(text_config, "vocab_size", None) or float("inf")
    choices += [*hub.end_tokens(config), 0]
    return next(int(token) for token in choices if token is not None and 0 <= token < size)


def _auto_class(causal: bool) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    return AutoModelForCausalLM if causal else AutoModelForSequenceClassification


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    key: str
    version: object
    source: hub.TextModel = dataclasses.field(compare=False)
    config: Any = dataclasses.field(compare=False)
    causal: bool


@lru_cache(maxsize=1)
def _read(wanted: _CacheKey) -> Built:
    """Read a model once for all trials of a worker, without drawing a trial's random numbers."""
    name = str(wanted.source.pretrained)
    with hub.loading(name, "model.pretrained"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model, report = _auto_class(wanted.causal).from_pretrained(
            name,
            revision=wanted.source.revision,
            config=wanted.config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
        )
    if getattr(model, "peft_config", None):
        raise InputError(
            f"model.pretrained: {name} holds an adapter. Name its merged model, or go on "
            "from its run with train.init_from."
        )
    absent = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    in_base = [
        n for n in absent if n.startswith(f"{model.base_model_prefix}.") and "pooler" not in n
    ]
    lacking = absent if wanted.causal else in_base
    if lacking:
        raise InputError(f"model.pretrained: {name} has no weights that fit {some(lacking, 3)}.")
    new_layers = sorted({weight.rpartition(".")[0] for weight in absent})
    model = copy.deepcopy(model)  # Its weights may be mapped from files that can change.
    return Built(model, new_layers, choose_padding(model, wanted.causal))
