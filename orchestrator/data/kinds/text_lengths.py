"""How many tokens of a text are kept: all that the model takes, in rows as wide as the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator import hub
from orchestrator.config.data import DataConfig
from orchestrator.data.io import Chunk
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.text_encoder import texts_of
from orchestrator.data.kinds.tokenizer import NO_LIMIT, Tokenizer
from orchestrator.errors import DataSettingError

USUAL_LENGTH = 512
_SHORT_BYTES = 240
"""Even two such texts fit the usual length, so they need not be tokenised to tell."""
_HARMLESS_BYTES = 2 << 30
_MOST_GROWTH = 64


@dataclass(frozen=True)
class Longest:
    tokens: int
    where: str


@dataclass(frozen=True)
class Lengths:
    least: int
    """The width of the stored rows, if no text needs more."""
    most: int
    """The number of tokens at which a text is cut."""
    model_takes_most: bool = False
    """Whether new texts may have `most` tokens. Other models may rely on the stored width."""

    @classmethod
    def of(cls, config: DataConfig, tokenizer: Tokenizer, format: int) -> "Lengths":
        model = getattr(config, "text_model", None) if format >= 3 else None
        given = config.max_length
        limit = None
        if model is not None and (model.pretrained or "model_type" in model.changes):
            limit = hub.most_tokens(model.config())
        if given and limit and given > limit:
            raise hub.too_long(limit)
        if given and tokenizer.longest and given > tokenizer.longest:
            raise DataSettingError(
                f"data.max_length: {config.tokenizer} takes at most {tokenizer.longest} "
                f"tokens, not {given}."
            )
        most = given or min(limit or NO_LIMIT, tokenizer.longest or NO_LIMIT)
        least = min(most, USUAL_LENGTH)
        if given and (model is None or not config.targets):
            least = given
        special_tokens = tokenizer.backend().num_special_tokens_to_add(
            len(config.features or ()) > 1
        )
        if least <= max(special_tokens, 1):
            raise DataSettingError(f"data.max_length: {least} leaves no room for a text.")
        return cls(least, most if format >= 3 else least, model is not None)

    def width(self, found: Sequence[Longest], special_tokens: int, rows: int, size: int) -> int:
        """Choose the stored width, for `rows` of `size` bytes with these longest texts."""
        width = min(self.most, max(self.least, sum(text.tokens for text in found) + special_tokens))
        stored = 4 * width * rows
        if width > self.least and stored > max(_HARMLESS_BYTES, _MOST_GROWTH * size):
            longest = max(found, key=lambda text: text.tokens)
            raise DataSettingError(
                f"data.max_length: the text at {longest.where} has {longest.tokens:,} tokens, far "
                f"more than the others, and all rows at that length would take {stored / 1e9:.0f} "
                "GB. Remove it, or set a lower data.max_length to cut texts there."
            )
        return width


def longest_texts(
    chunk: Chunk, features: Sequence[str] | None, tokenizer: Tokenizer
) -> dict[str, Longest]:
    """Find the longest text of each column. A short text's count of tokens is an upper bound."""
    names = chunk.table.column_names
    found = {}
    for name in pair_up(features, names).values() if features else names:
        if not _is_text(chunk.table[name].type):
            continue
        texts = texts_of(chunk, name)
        sizes = pc.binary_length(texts).to_numpy()
        tokens = sizes + 1
        long = (sizes > _SHORT_BYTES).nonzero()[0]
        if len(long):
            encoded = tokenizer.backend().encode_batch_fast(
                texts.take(long).to_pylist(), add_special_tokens=False
            )
            tokens[long] = [len(each) for each in encoded]
        found[name] = Longest(int(tokens.max()), chunk.where(int(tokens.argmax())))
    return found


def longer_of(one: Mapping[str, Longest], other: Mapping[str, Longest]) -> dict[str, Longest]:
    merged = dict(one)
    for name, text in other.items():
        known = pair_up([name], list(merged)).get(name, name)
        if known not in merged or text.tokens > merged[known].tokens:
            merged[known] = text
    return merged


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())
