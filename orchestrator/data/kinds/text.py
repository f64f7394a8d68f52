"""`text`: texts with a target each, or without one for next-token prediction."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow.compute as pc

from orchestrator.data.columns import Profile, match_column
from orchestrator.data.columns.fitting import fit_targets_alone
from orchestrator.data.io import Chunk, ReadOptions
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds import text_sources
from orchestrator.data.kinds.base import Fitted, Source
from orchestrator.data.kinds.table import TableKind
from orchestrator.data.kinds.table_sources import Table, TableSummary, read_options
from orchestrator.data.kinds.text_encoder import TextEncoder, texts_of
from orchestrator.data.kinds.text_lengths import Lengths, Longest, longer_of, longest_texts
from orchestrator.data.kinds.text_sources import open_columns, open_plain, plain_files
from orchestrator.data.kinds.tokenizer import Tokenizer
from orchestrator.errors import DataSettingError, InputError, some

_PROSE_WORDS = 3


@dataclass(frozen=True)
class TextSummary(TableSummary):
    """A summary of a table of texts, whose profile covers the targets alone."""

    features: Sequence[str] = ()
    whole_files: bool = False
    size: int = 0
    """The bytes of all columns."""
    longest: Mapping[str, Longest] = field(default_factory=dict)
    """Each column's longest text, if the width of the stored rows depends on it."""

    def merge(self, other: Any) -> "TextSummary":
        return replace(
            self,
            profile=self.profile.merge(other.profile),
            size=self.size + other.size,
            longest=longer_of(self.longest, other.longest),
        )


class TextKind(TableKind):
    # Opening works these out, so that tasks get them and need not load transformers.
    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.named(self.config.tokenizer)

    @cached_property
    def _lengths(self) -> Lengths:
        return Lengths.of(self.config, self._tokenizer, self.format)

    def open(self, source: Any, train: Source | None) -> Table:
        config, tokenizer, lengths = self.config, self._tokenizer, self._lengths
        table = self._open_table(source, read_options(config, train, self.format), config.features)
        named = self._columns_by_setting()
        required_settings = ["target"] if train else ["target", "ignore", "group"]
        for key in required_settings:
            for name in named[key]:
                match_column(name, table.columns, f"data.{key}")
        if train:
            assert isinstance(train.summary, TextSummary)
            features = train.summary.features
        else:
            features = self._features(table)
        for name in features:
            match_column(name, table.columns, "data.features")
        if isinstance(train, Table) and config.targets:
            table = table.named_like(train)

        def content() -> Iterator[bytes]:
            yield tokenizer.packed.encode() + f"{tokenizer.longest}".encode()
            if self.format >= 3:
                yield f"{lengths.least} {lengths.most} {lengths.model_takes_most}".encode()
            yield from table.content()

        whole_files = isinstance(table, text_sources.PlainTable) and bool(config.targets)
        summary = TextSummary(Profile(), table.options, features=features, whole_files=whole_files)
        notes = list(table.notes)
        accounted_for = [*features, *named["target"], *named["group"], *named["ignore"]]
        used = pair_up(accounted_for, table.columns).values()
        unused = [name for name in table.columns if name not in used]
        if unused and not train:
            notes.append(f"Only the texts are inputs. Not used: {some(map(repr, unused))}.")
        return replace(table, content=content, summary=summary, notes=notes)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Table:
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        source = text_sources.as_rows(source, encoder.features)
        targets = self.config.targets
        options = replace(
            encoder.options, optional=[] if labelled else targets, keep_empty=not labelled
        )
        files = plain_files(source) if len(encoder.features) == 1 else []
        if files and not encoder.whole_files:  # They may be tables all the same.
            with contextlib.suppress(InputError):
                table = open_columns(source, options, targets)
                if pair_up(encoder.features, table.columns) or (labelled and targets):
                    return table
        if not files:
            return open_columns(source, options, targets)
        unit: text_sources.Unit = "paragraph"
        if encoder.whole_files:
            unit = "file"
        elif targets:
            unit = "line"
        return open_plain(files, options, unit, encoder.features[0])

    def survey(self, chunk: Chunk) -> TextSummary:
        summary = TextSummary(self._profile_of_targets(chunk), size=chunk.table.nbytes)
        if not self.config.targets or self._lengths.least == self._lengths.most:
            return summary
        return replace(summary, longest=longest_texts(chunk, self.config.features, self._tokenizer))

    def measure(self, chunk: Chunk, whole: TableSummary) -> Profile:
        return self._profile_of_targets(chunk)

    def stored_rows(self, rows: int, whole: TextSummary) -> int:
        """Estimate the rows of packed texts, at three bytes for a token that is not a byte."""
        if self.config.targets:
            return rows
        tokens = whole.size * rows // whole.profile.rows // (3 if self.config.tokenizer else 1)
        return tokens // self._lengths.least

    def fit(self, whole: Any, train: Profile) -> Fitted:
        targets = fit_targets_alone(whole.profile, train, self.spec())
        width = self._width(whole)
        encoder = TextEncoder(
            features=list(whole.features),
            columns=targets,
            tokenizer=self._tokenizer,
            max_length=self._lengths.most if self._lengths.model_takes_most else width,
            options=whole.options,
            whole_files=whole.whole_files,
            width=width,
            padding_token=self._tokenizer.padding if self.format >= 3 else None,
        )
        how = f"of up to {width}" if targets.targets else f"packed in sequences of {width}"
        described = [(name, f"text, {how} tokens") for name in whole.features]
        described += targets.descriptions
        notes = [*targets.notes]
        if not self.config.tokenizer:
            notes.append("Each byte of a text is a token. data.tokenizer names another tokenizer.")
        return Fitted(encoder, notes, described)

    def _open_table(
        self, source: Any, options: ReadOptions, features: Sequence[str] | None
    ) -> Table:
        config = self.config
        by_folder = config.targets in ([], [text_sources.LABEL])
        in_columns = features or config.columns or config.separator or not by_folder
        files = [] if in_columns else plain_files(source)
        if files:
            return open_plain(files, options, "file" if config.targets else "paragraph")
        return open_columns(source, options, config.targets)

    def _features(self, table: Table) -> list[str]:
        config, named = self.config, self._columns_by_setting()
        taken = [*named["target"], *named["ignore"], *named["group"]]
        taken = [match_column(name, table.columns, "data") for name in taken]
        free = [name for name in table.columns if name not in taken]
        first = next(table.chunks(), None)
        if first is None:
            raise InputError("it holds no text.")
        prose = [name for name in text_sources.prose_columns(first, _PROSE_WORDS) if name in free]
        given = [
            match_column(name, table.columns, "data.features") for name in config.features or ()
        ]
        features = given or prose
        if not features and len(free) == 1:
            features = free
        if not features or (config.targets and len(features) > 2):
            raise DataSettingError(
                "data.features should name the column of texts, or a pair of them, out of: "
                f"{some(map(repr, free))}."
            )
        for name in features:
            if name not in free and name not in named["group"]:
                raise DataSettingError(
                    f"data.features: {name!r} is the target, so it cannot be an input."
                )
        if not any(pc.any(pc.not_equal(texts_of(first, name), "")).as_py() for name in features):
            raise DataSettingError(f"data.features: {features[0]!r} is empty in the first rows.")
        return features

    def _width(self, whole: TextSummary) -> int:
        names = pair_up(whole.features, list(whole.longest)).values()
        is_pair = len(whole.features) > 1
        special_tokens = self._tokenizer.backend().num_special_tokens_to_add(is_pair)
        if is_pair:
            special_tokens += 2  # A line break may join the two.
        found = [whole.longest[name] for name in names]
        return self._lengths.width(found, special_tokens, whole.profile.rows, whole.size)

    def _profile_of_targets(self, chunk: Chunk) -> Profile:
        return Profile.of(replace(chunk, table=chunk.table.select(self._targets(chunk))))
