"""Running a Transformers model on a batch, so that each text gets the output that it has alone.

Architectures differ: most ignore padding on the right, XLNet needs it on the left, and some mix it
into the text. So a model is tried once, and one that no padding suits is run without any.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from orchestrator import InputError, hub

from .shapes import within_lengths

Padding = Literal["right", "left", "none"]

_TRIED_LENGTHS = (24, 13, 9)
_TOLERANCE = 1e-4
"""The tolerance is relative to the largest output. Rounding stays well below it."""
_NEVER_PADDED = {"canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso"}
"""These mix in their padding, which hardly shows while their weights are still small."""


class Texts(NamedTuple):
    tokens: Tensor
    """The tokens are [rows, width], with each text on the left."""
    lengths: Tensor
    segments: Tensor | None = None

    def rows(self, chosen: Tensor) -> "Texts":
        width = int(self.lengths[chosen].max())
        segments = None if self.segments is None else self.segments[chosen, :width]
        return Texts(self.tokens[chosen, :width], self.lengths[chosen], segments)


class Outputs(NamedTuple):
    logits: Tensor
    embeddings: Tensor | None
    """An embedding is the mean of the last layer's states."""


def run(model: Any, texts: Texts, padding: Padding, embed: bool = False) -> Outputs:
    groups = list(_groups(model.config, texts, padding))
    if not groups:
        return _run_together(model, texts, padding, embed)
    parts = [_run_together(model, texts.rows(rows), padding, embed) for rows in groups]
    logits = [part.logits for part in parts]
    if logits[0].ndim == 3:  # For each token.
        width = texts.tokens.shape[1]
        logits = [torch.nn.functional.pad(own, (0, 0, 0, width - own.shape[1])) for own in logits]
    order = torch.cat(groups).argsort()
    embeddings = [part.embeddings for part in parts if part.embeddings is not None]
    return Outputs(torch.cat(logits)[order], torch.cat(embeddings)[order] if embeddings else None)


def choose_padding(model: Any, next_token: bool) -> Padding:
    """Refuses a model that cannot read a text, or that sees the token which it is to predict."""
    config, was_training = model.config, model.training
    texts = _trial_texts(config, next_token)
    model.eval()
    with torch.no_grad(), torch.random.fork_rng([]), hub.quietly():
        try:
            alone = run(model, texts, "none").logits
        except Exception as error:
            raise InputError(
                f"model: this {config.model_type} model cannot be run on a text alone. "
                f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            ) from None
        if next_token:
            _refuse_seeing_ahead(model, texts, alone)
        sides: list[Padding] = ["right", "left"]
        if config.model_type in _NEVER_PADDED:
            sides = []
        elif next_token:
            sides = ["right"]
        found = next((side for side in sides if _suits(side, model, texts, alone)), None)
    model.train(was_training)
    return found or "none"


def no_causal_model(config: Any) -> InputError:
    return InputError(
        f"data.target is missing, which means next-token prediction, but a {config.model_type} "
        "model is no causal language model. Name a target, or a model such as gpt2."
    )


def _groups(config: Any, texts: Texts, padding: Padding) -> Iterator[Tensor]:
    """Yield the groups of rows that may share a pass, or nothing if all may."""
    keys = []
    if padding == "none" or _rescales_positions(config, texts.tokens.shape[1]):
        keys.append(texts.lengths)
    if config.is_encoder_decoder:  # They want equally many end tokens, which a text may spell out.
        keys.append(_ends(config, texts))
    if keys:
        kinds, kind_of_row = torch.stack(keys, 1).unique(dim=0, return_inverse=True)
        yield from ((kind_of_row == kind).nonzero()[:, 0] for kind in range(len(kinds)))


def _rescales_positions(config: Any, width: int) -> bool:
    """LongRoPE turns to other frequencies, for all rows, once a batch is wide enough."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and width > rope["original_max_position_embeddings"]


def _ends(config: Any, texts: Texts) -> Tensor:
    ends = torch.tensor(hub.end_tokens(config), dtype=torch.long, device=texts.tokens.device)
    return (torch.isin(texts.tokens, ends) & within_lengths(texts.tokens, texts.lengths)).sum(1)


def _run_together(model: Any, texts: Texts, padding: Padding, embed: bool) -> Outputs:
    config = model.config.get_text_config()
    real = within_lengths(texts.tokens, texts.lengths)
    # A decoder that classifies finds the end of a text by this token, and not by the mask.
    inputs = {"input_ids": texts.tokens.masked_fill(~real, config.pad_token_id)}
    inputs["attention_mask"] = real.long()
    if texts.segments is not None and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = texts.segments
    if padding == "left":
        width = real.shape[1]
        positions = (torch.arange(width, device=real.device) + texts.lengths[:, None]) % width
        inputs = {name: values.gather(1, positions) for name, values in inputs.items()}
    options = {"output_hidden_states": True} if embed else {}
    # T5Gemma's classifiers turn the cache off themselves, and cannot be told to.
    if hasattr(config, "use_cache") and not model.config.model_type.startswith("t5gemma"):
        options["use_cache"] = False
    try:
        result = model(**inputs, **options)
    except (IndexError, RuntimeError, ValueError):
        if model.config.is_encoder_decoder and not _ends(model.config, texts).all():
            raise InputError(
                f"data.tokenizer: a {model.config.model_type} model reads its output at its end "
                "token, and this tokenizer ends no text with that. Use the model's own."
            ) from None
        raise
    if not embed or not getattr(result, "hidden_states", None):
        return Outputs(result.logits, None)
    states = result.hidden_states[-1]
    if states.shape[1] != real.shape[1]:  # It has pooled the tokens.
        return Outputs(result.logits, states.mean(1))
    weights = inputs["attention_mask"][..., None]
    return Outputs(result.logits, (states * weights).sum(1) / weights.sum(1))


def _trial_texts(config: Any, next_token: bool) -> Texts:
    """Make texts of ordinary tokens. An encoder-decoder classifier's end with its end token."""
    text_config = config.get_text_config()
    settings = config.to_dict() | text_config.to_dict()
    special = [value for key, value in settings.items() if key.endswith(("token_id", "index"))]
    size = min(getattr(text_config, "vocab_size", None) or 100, 1000)
    ordinary = [token for token in range(size) if token not in special] or [0]
    lengths = torch.tensor(_TRIED_LENGTHS).clamp(max=hub.most_tokens(config) or _TRIED_LENGTHS[0])
    if lengths[-1] == lengths[0]:
        lengths[-1] = max(1, int(lengths[0]) - 2)
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(len(ordinary), (len(lengths), int(lengths[0])), generator=generator)
    tokens = torch.tensor(ordinary)[drawn]
    if config.is_encoder_decoder and not next_token:
        for end in hub.end_tokens(config)[:1]:
            tokens[torch.arange(len(lengths)), lengths - 1] = end
    return Texts(tokens, lengths)


def _refuse_seeing_ahead(model: Any, texts: Texts, alone: Tensor) -> None:
    longest, half = texts.tokens[:1].clone(), int(texts.lengths[0]) // 2
    longest[0, half:] = texts.tokens[1, half:]
    changed = run(model, Texts(longest, texts.lengths[:1]), "none").logits
    if not _close(changed[0, :half], alone[0, :half]):
        raise no_causal_model(model.config)


def _suits(side: Padding, model: Any, texts: Texts, alone: Tensor) -> bool:
    try:
        padded = _run_together(model, texts, side, embed=False).logits
    except (IndexError, RuntimeError, ValueError):
        return False
    if alone.ndim == 3:
        real = within_lengths(texts.tokens, texts.lengths)
        return _close(padded[real], alone[real])
    return _close(padded, alone)


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
