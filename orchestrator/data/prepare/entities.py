"""Finding the column that says whose rows these are: a patient's, a customer's, a speaker's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from orchestrator.data.columns.dates import read_dates
from orchestrator.data.columns.kinds import has_id_name
from orchestrator.data.columns.numerals import is_number_type, read_numerals
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.names import loose
from orchestrator.data.prepare.chronology import Times
from orchestrator.data.prepare.row_keys import MISSING, cell_hashes
from orchestrator.data.prepare.sketch import Sketch


class Rank(IntEnum):
    """How surely a column's name stands for an entity. The surest is the lowest."""

    PERSON = 0
    EPISODE = 1
    THING = 2
    UNNAMED = 3


_PERSONS = (
    "patient|user|customer|cust|client|subject|subj|speaker|spk|participant|person|individual|member"
    "|account|household|family|student|pupil|employee|author|writer|reviewer|respondent|player"
    "|athlete|driver|visitor|buyer|borrower|donor|child|animal|mouse|mrn|pid|uid|entity"
    "|volunteer|proband|applicant|signer|rater|annotator|subscriber|policyholder|cardholder|ptid"
    "|ssn|msisdn"
)
_EPISODES = "session|visit|encounter|admission|case|recording|conversation|trip|episode|study"
_FIXTURES = "store|shop|branch|outlet|product|item|sku|location|team|model|warehouse|route"
"""New rows are often about the same ones, so that a model may use them as a category."""
_THINGS = (
    "site|hospital|clinic|school|company|firm|device|machine|engine|unit|sensor|station|vehicle"
    "|order|batch|lot|sample|specimen|document|doc|video|image|file|group|serial|name|email"
    "|candidate|worker|teacher|doctor|artist|singer|actor|seller|owner|farm|plant|plot|tree|well"
    "|cow|dog|rat|bird|slide|scan|lesion|cell|molecule|compound|protein|battery|bearing|turbine"
    "|wafer|run|trial|experiment|match|game|query|imei|vin|ip|ip address|" + _FIXTURES
)
_CATEGORIES = (
    "type|class|category|cat|kind|status|level|tier|segment|plan|gender|sex|race|city|state|country"
    "|region|district|zone|area|language|currency|colou?r|genre|brand|department|dept|channel"
    "|source|method|mode|label|code|day|week|month|year|hour|season"
)
_ID = "id|uid|tag|uuid|guid|key|no|nr|nbr|num|number|code|name|ref|hash|idx|index|identifier"
_MAY_NUMBER_THINGS = re.compile(r".* (no|nr|nbr|num|number)|[a-z]id")
_ALSO_CATEGORIES = re.compile(
    "subject|member|account|family|student|driver|animal|client|" + _EPISODES
)
"""A column `subject` may hold maths and history."""
_ALSO_KINDS = re.compile("customer|buyer|visitor|employee|borrower|donor|applicant|subscriber")
"""A column `customer` may hold new, returning and a few more words."""
_ALSO_COUNTS = re.compile(
    "(child|family|household|member|visit|encounter|admission|case|trip|episode)(no|nr|num|number)?"
)
"""A column `visit` may hold 1 for each patient's first."""

_MOST_CANDIDATES = 6
_FEWEST = 5
_FEWEST_RECOGNISED = 10
_FEWEST_THINGS = 21
_MOST_ROWS_OF_A_THING = 50


def rank_of_name(name: str) -> Rank | None:
    words = _words(name)
    for rank, nouns in ((Rank.PERSON, _PERSONS), (Rank.EPISODE, _EPISODES), (Rank.THING, _THINGS)):
        if re.fullmatch(rf"(id )?({nouns})|(.* )?({nouns}) ?({_ID})|.*({nouns})id", words):
            return rank
    is_category = re.fullmatch(rf"(.* )?({_CATEGORIES}) ?id|id (.* )?({_CATEGORIES})", words)
    return Rank.THING if has_id_name(name) and not is_category else None


def _words(name: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()))


def candidates(head: Chunk, names: Sequence[str]) -> dict[str, Rank]:
    """Find the columns whose names, or first cells, look like those of IDs."""
    ranks = {}
    for name in names:
        rank = _rank(head, name)
        if rank is not None:
            ranks[name] = rank
    surest = sorted(ranks, key=ranks.__getitem__)[:_MOST_CANDIDATES]
    return {name: ranks[name] for name in surest}


def _rank(head: Chunk, name: str) -> Rank | None:
    column, rank = arrays.whole(head.table[name]), rank_of_name(name)
    if rank is None and _MAY_NUMBER_THINGS.fullmatch(_words(name)):
        rank = Rank.THING
    if not (arrays.is_text(column) or (is_number_type(column.type) and rank is not None)):
        return None
    numerals = read_numerals(head, name)
    if not numerals.other.any():
        is_whole = not (np.nan_to_num(numerals.values, posinf=0, neginf=0) % 1).any()
        return rank if is_whole else None
    if rank is None:
        are_codes = arrays.matches(column.drop_null(), r"^\S*\d\S*$").all()
        return Rank.UNNAMED if are_codes and read_dates(head, name).other.any() else None
    if arrays.matches(column, r"\d").any():
        return rank
    are_kinds = _ALSO_KINDS.fullmatch(name.lower()) and len(column.unique()) < _FEWEST_THINGS
    return Rank.THING if are_kinds or _ALSO_CATEGORIES.fullmatch(name.lower()) else rank


def sketch(chunk: Chunk, name: str, measures: Sequence[Array], times: Times | None) -> Sketch:
    """Aggregate, for each value of a column, its rows' `measures` and first and last time.

    The first of the measures is the target, and the others are inputs.
    """
    keys = cell_hashes(chunk, name)
    known = keys != MISSING
    sums, minima = {}, {}
    for number, values in enumerate(measures):
        sums[f"sum {number}"] = values[known]
        sums[f"squares {number}"] = values[known] ** 2
    for order, each in (times or {}).items():
        minima[f"first {order}"] = each[known]
        minima[f"minus last {order}"] = -each[known]
    return Sketch.of(keys[known], sums, minima)


@dataclass(frozen=True)
class Entity:
    """A column that may say whose rows these are, with the statistics of each of its values."""

    column: str
    rank: Rank
    sketch: Sketch

    @property
    def count(self) -> int:
        return round(len(self.sketch.keys) / self.sketch.sampled_share)

    def explained(self, measure: int) -> float:
        """Return the share of a measure's variance that lies between entities: adjusted R²."""
        rows, sums = self.sketch.rows, self.sketch.sums[f"sum {measure}"]
        total, squares = int(rows.sum()), self.sketch.sums[f"squares {measure}"].sum()
        if total == len(rows):
            return 0.0
        variance = (squares - sums.sum() ** 2 / total) / (total - 1)
        within = (squares - (sums**2 / rows).sum()) / (total - len(rows))
        return float(1 - within / variance) if variance > 0 else 0.0

    @property
    def hints_at_target(self) -> bool:
        return self.explained(0) > 0.2

    @property
    def gives_target_away(self) -> bool:
        return self.explained(0) > 0.9 and self.sketch.repeated_share > 0.5

    @property
    def explained_inputs(self) -> list[float]:
        measures = sum(name.startswith("sum ") for name in self.sketch.sums)
        return [self.explained(number) for number in range(1, measures)]

    @property
    def shows_in_inputs(self) -> bool:
        return any(share > 0.5 for share in self.explained_inputs)

    @property
    def is_recognisable(self) -> bool:
        """Whether the rows of one entity are so alike that a model would know it without its ID."""
        shares = self.explained_inputs
        return sum(share > 0.8 for share in shares) > max(1, len(shares) / 2)

    @property
    def is_plausible(self) -> bool:
        """Whether these are entities. A few values with many rows each are mostly a category."""
        if not self.sketch.repeated_share:
            return False
        if self.rank <= Rank.EPISODE:
            may_count = _ALSO_COUNTS.fullmatch(loose(self.column))
            return self.count >= (_FEWEST_THINGS if may_count else _FEWEST)
        if self.sketch.repeated_share < 0.1:
            return False
        is_fixture = re.search(rf"({_FIXTURES}) ?({_ID})?$", _words(self.column))
        if self.is_recognisable and self.explained(0) > 0.4 and not is_fixture:
            return self.count >= (_FEWEST_RECOGNISED if self.rank == Rank.THING else _FEWEST_THINGS)
        if self.count < _FEWEST_THINGS:
            return False
        has_few_rows = bool(self.sketch.rows.mean() <= _MOST_ROWS_OF_A_THING)
        if not has_id_name(self.column):
            return has_few_rows and self.gives_target_away and self.shows_in_inputs
        could_be_known = self.hints_at_target and self.shows_in_inputs
        return self.gives_target_away or (has_few_rows and (could_be_known or not is_fixture))

    def is_class(self, classes: int) -> bool:
        return self.count <= classes and self.explained(0) > 0.99

    def starts(self, order: str) -> Array:
        return self.sketch.minima[f"first {order}"]

    def is_short_lived(self, order: str) -> bool:
        """Whether entities come and go, so that the latest of them have the latest rows."""
        first, last = self.starts(order), -self.sketch.minima[f"minus last {order}"]
        dated = ~np.isnan(first)
        if not dated.any():
            return False
        lifetime = np.average((last - first)[dated], weights=self.sketch.rows[dated])
        return bool(lifetime < 0.25 * (last[dated].max() - first[dated].min()))


def choose(
    ranks: Mapping[str, Rank], sketches: Mapping[str, Sketch], classes: int
) -> Entity | None:
    """Choose an entity that predicts the target, then the surest, and then the coarsest.

    Where the target's `classes` are the entities themselves, none of them can be held out.
    """
    entities = (Entity(name, rank, sketches[name]) for name, rank in ranks.items())
    return min(
        (entity for entity in entities if entity.is_plausible and not entity.is_class(classes)),
        key=lambda entity: (not entity.hints_at_target, entity.rank, entity.count),
        default=None,
    )
