"""A tokenizer as a model carries it. Using one loads neither transformers nor torch."""

import base64
import json
import tempfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator import hub
from orchestrator.errors import InputError

_KEY = "model.pretrained or data.tokenizer"
_SETTINGS = "tokenizer_config.json"
NO_LIMIT = 10**6


@dataclass(frozen=True)
class Tokenizer:
    packed: str
    """The files that `save_pretrained` writes, as JSON, compressed, in base64."""
    vocab_size: int
    end: int | None
    """The token that ends a text."""
    padding: int | None
    marks_pairs: bool
    """Whether it puts tokens of its own between the two texts of a pair."""
    longest: int | None
    """The most tokens that it or its folder's configuration states. Fingerprints hold it."""

    @classmethod
    def named(cls, name: str | None) -> "Tokenizer":
        """Load from a folder, a hub name or `name@revision`. Without a name, a byte is a token."""
        hub.require_extra("data.kind: text", "transformers")
        if name and (Path(name).is_absolute() or Path(name).is_dir()):
            return _load(name, None, hub.version_of(name))
        name, _, revision = (name or "").partition("@")
        return _load(name or None, revision or None, ())

    def files(self, max_length: int | None = None, padding_side: str = "right") -> dict[str, str]:
        """Unpack the files. With `max_length`, they cut a text where the trained model did."""
        files = dict(json.loads(zlib.decompress(base64.b64decode(self.packed))))
        if max_length:
            settings = json.loads(files[_SETTINGS]) | {"model_max_length": max_length}
            settings["padding_side"] = padding_side
            files[_SETTINGS] = json.dumps(settings, indent=2)
        return files

    def backend(self, cut_at: int | None = None, side: str = "right") -> Any:
        return _backend(self, cut_at, side)


@lru_cache(maxsize=4)
def _backend(tokenizer: Tokenizer, cut_at: int | None, side: str) -> Any:
    hub.require_extra("data.kind: text", "tokenizers")
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(tokenizer.files()["tokenizer.json"])
    backend.no_padding()
    if cut_at:
        backend.enable_truncation(cut_at, direction=side)
    else:
        backend.no_truncation()
    return backend


@lru_cache(maxsize=4)
def _load(name: str | None, revision: str | None, version: object) -> Tokenizer:
    from transformers import AutoConfig, AutoTokenizer

    limits: list[Any] = []
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    with hub.loading(name or "", _KEY), tempfile.TemporaryDirectory() as scratch:
        if name and (not Path(name).is_dir() or Path(name, "config.json").exists()):
            config = AutoConfig.from_pretrained(name, **options)
            limits.append(getattr(config, "max_position_embeddings", None))
        loaded: Any = AutoTokenizer.from_pretrained(name, **options) if name else _byte_tokenizer()
        loaded.pad_token = loaded.pad_token or loaded.eos_token
        loaded.save_pretrained(scratch)
        found = sorted(
            file for file in Path(scratch).iterdir() if file.suffix in (".json", ".jinja")
        )
        files = {file.name: file.read_text("utf-8") for file in found}
    if "tokenizer.json" not in files or len(loaded) <= len(loaded.all_special_tokens) + 1:
        raise InputError(f"{_KEY}: {name!r} has no tokenizer.json. Name a tokenizer that has one.")
    limits.append(loaded.model_max_length)
    special_tokens = loaded.num_special_tokens_to_add
    return Tokenizer(
        packed=_pack(files),
        vocab_size=max(loaded.get_vocab().values()) + 1,
        end=loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id,
        padding=loaded.pad_token_id,
        marks_pairs=special_tokens(pair=True) > special_tokens(pair=False),
        longest=min((limit for limit in limits if limit and 0 < limit < NO_LIMIT), default=None),
    )


def _pack(files: dict[str, str]) -> str:
    settings = json.loads(files[_SETTINGS])
    for key in (
        "is_local",
        "local_files_only",
    ):  # Where it came from must not change a fingerprint.
        settings.pop(key, None)
    files = {**files, _SETTINGS: json.dumps(settings, indent=2)}
    return base64.b64encode(zlib.compress(json.dumps(files).encode())).decode()


def _byte_tokenizer() -> Any:
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import PreTrainedTokenizerFast

    symbols = ["<pad>", "<end>", *sorted(ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
