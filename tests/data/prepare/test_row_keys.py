"""Cells have the same hash if, and only if, they are equal."""

import pyarrow as pa

from orchestrator.data.io import Chunk
from orchestrator.data.prepare.row_keys import cell_hashes


def hashes(cells):
    return cell_hashes(Chunk.of(pa.table({"text": cells})), "text").tolist()


def test_a_text_has_its_own_hash_whatever_its_length_and_its_neighbours():
    texts = [letter * count + end for letter in "xé字" for count in range(1, 50) for end in "ab"]
    together = hashes([*texts, None])
    assert len(set(together)) == len(texts) + 1
    assert together[:-1] == [hashes([text])[0] for text in texts]
