"""Headers of several rows, as pandas writes a frame whose columns have several levels."""

import itertools
from collections.abc import Callable, Sequence

Rows = Sequence[Sequence[str]]
_MOST_LEVELS = 6


def above_index_names(
    rows: Rows, is_data: Callable[[int, str], bool]
) -> tuple[list[str], int] | None:
    """The names and the rows that they take, where a last row names just the index.

    `is_data` tells whether a cell could be a value of the column at a place.
    """
    top = next(at for at, row in enumerate(rows) if any(row))
    for at in range(top + 2, min(top + _MOST_LEVELS + 1, len(rows) - 1)):
        levels, index = rows[top:at], list(itertools.takewhile(bool, rows[at]))
        width = len(index)
        if not index or any(rows[at][width:]) or width == len(rows[at]):
            continue
        is_whole = all(len(level) == len(rows[at]) and level[width] for level in levels)
        leading = [*((0, level[0]) for level in levels), *enumerate(index)]
        # Above an index of words, only its corner shows that these are no rows of data.
        is_header = not any(level[0] for level in levels)
        is_header |= not any(cell and is_data(place, cell) for place, cell in leading)
        if is_whole and is_header and not any(any(level[1:width]) for level in levels):
            return [*index, *joined([level[width:] for level in levels])], at + 1
    return None


def joined(levels: Rows) -> list[str]:
    """Such as Close_ACME. A level that is the same for all columns says nothing."""
    # A merged cell of a sheet stands for the empty ones after it.
    filled = [list(level) for level in levels]
    for level, place in itertools.product(filled[:-1], range(1, len(filled[0]))):
        level[place] = level[place] or level[place - 1]
    telling = [level for level in filled if len(set(level)) > 1] or filled[:1]
    return ["_".join(filter(None, parts)) for parts in zip(*telling, strict=True)]
