"""What the users of the `transformers` extra share: its absence, configurations, failures."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.environment import log_level
from orchestrator.errors import InputError, suggest

_POSITIONS_FOLLOW_PADDING = {
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke"),
    *("markuplm", "mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
    "xmod",
}
_POSITION_LIMITS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
    "max_target_positions",
)


class TextModel(NamedTuple):
    """The settings of `model: transformers` that say which model it is."""

    pretrained: str | None = None
    revision: str | None = None
    changes: Mapping[str, Any] = {}

    def config(self, vocab_size: int | None = None, **more: Any) -> Any:
        """Build the configuration. `vocab_size` is for a new model, and `more` are our changes."""
        from transformers import CONFIG_MAPPING

        stored = self._stored(vocab_size)
        config_class = CONFIG_MAPPING[stored["model_type"]]
        changes = {
            config_class.attribute_map.get(key, key): value for key, value in self.changes.items()
        }
        if "transformers_version" not in changes:  # A whole config may have keys of its own.
            with quietly():
                known = {
                    *stored,
                    *config_class().to_dict(),
                    *config_class.attribute_map,
                    "attn_implementation",
                }
            if unknown := changes.keys() - known:
                key = min(unknown)
                raise InputError(
                    f"model.config.{key} is no setting of this model. {suggest(key, known)}"
                )
        for key in changes.keys() & stored.keys() & config_class.sub_configs.keys():
            if isinstance(stored[key], Mapping) and isinstance(changes[key], Mapping):
                changes[key] = {**stored[key], **changes[key]}
        try:
            with quietly():
                return config_class.from_dict(stored | changes | more)
        except Exception as error:  # The library's validation has errors of its own.
            raise InputError(f"model.config: {' '.join(str(error).split())}") from None

    def _stored(self, vocab_size: int | None) -> dict[str, Any]:
        from transformers import CONFIG_MAPPING, AutoConfig

        if self.revision and (not self.pretrained or Path(self.pretrained).is_dir()):
            raise InputError(
                "model.revision would have no effect: model.pretrained names no model on the hub."
            )
        if self.pretrained:
            with loading(self.pretrained, "model.pretrained"):
                config = AutoConfig.from_pretrained(
                    self.pretrained, revision=self.revision, trust_remote_code=False
                )
            return dict(config.to_dict())
        if (kind := self.changes.get("model_type")) is None:
            raise InputError(
                "model.pretrained is missing. It names a model on the hub, or a folder."
            )
        if kind not in CONFIG_MAPPING:
            raise InputError(f"model.config.model_type: {suggest(kind, CONFIG_MAPPING.keys())}")
        size = {"vocab_size": vocab_size} if vocab_size else {}
        is_nested = "text_config" in CONFIG_MAPPING[kind].sub_configs
        return {"model_type": kind, **({"text_config": size} if is_nested else size)}


def positions_follow_padding(config: Any) -> bool:
    """Whether positions are numbered from the padding token plus one, as in RoBERTa."""
    config = config.get_text_config()
    is_rotary = getattr(config, "position_embedding_type", None) == "rotary"
    return config.model_type in _POSITIONS_FOLLOW_PADDING and not is_rotary


def most_tokens(config: Any) -> int | None:
    """Return the most tokens that the model takes in one text, or None if it has no limit."""
    config = config.get_text_config()
    limits = [getattr(config, key, None) for key in _POSITION_LIMITS]
    most = min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)
    if most and positions_follow_padding(config):
        padding = 1 if config.model_type == "mpnet" else config.pad_token_id or 0
        return most - padding - 1
    return most


def too_long(most: int) -> InputError:
    return InputError(f"data.max_length: the model takes at most {most} tokens.")


def end_tokens(config: Any) -> list[int]:
    ends = getattr(config.get_text_config(), "eos_token_id", None)
    if ends is None:
        return []
    return [ends] if isinstance(ends, int) else list(ends)


def commit_of(model: TextModel) -> str | None:
    """Return the commit that a hub model's revision stood for when its config was last read."""
    from huggingface_hub import try_to_load_from_cache

    if not model.pretrained or Path(model.pretrained).is_dir():
        return None
    file = try_to_load_from_cache(model.pretrained, "config.json", revision=model.revision)
    return Path(file).parent.name if isinstance(file, str) else None


def require_extra(purpose: str, *packages: str) -> None:
    if absent := [name for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(
            f"{purpose} needs {' and '.join(absent)}. Install this package's extra: "
            "pip install '.[transformers]' in its source folder."
        )


def version_of(name: str) -> tuple[int, ...]:
    """Return a cache key that changes when a local folder's files do."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    return tuple(file.stat().st_mtime_ns for file in files)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the library's progress bars, and its reports on newly initialised layers."""
    from transformers.utils import logging as library_logging

    had_bars = library_logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"), log_level("transformers", logging.ERROR):
        library_logging.disable_progress_bar()
        try:
            with log_level("huggingface_hub", logging.ERROR):
                yield
        finally:
            if had_bars:
                library_logging.enable_progress_bar()


@contextlib.contextmanager
def loading(name: str, key: str) -> Iterator[None]:
    """Turn any failure to load a model or a tokenizer into an InputError that names `key`."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"{key}: there is no folder {name}.")
    try:
        with quietly():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if _is_gated(error):
            raise InputError(
                f"{key}: {name!r} is a gated model. Ask for access at "
                f"https://huggingface.co/{name} and, once it is granted, log in with "
                "`hf auth login` or set HF_TOKEN, on every machine that trains."
            ) from None
        first, *others = (str(error).strip() or repr(error)).splitlines()
        advice = [line for line in others if "https://" in line or " login" in line]
        cause = " ".join(line.strip() for line in (first, *advice))
        how = "loaded" if Path(name).is_dir() else "downloaded, and is no folder here"
        raise InputError(f"{key}: {name!r} cannot be {how}. {cause}") from None


def _is_gated(error: BaseException) -> bool:
    from huggingface_hub.errors import GatedRepoError

    cause: BaseException | None = error
    while cause is not None:  # transformers raises an OSError from the hub's error.
        if isinstance(cause, GatedRepoError):
            return True
        cause = cause.__cause__
    return False
