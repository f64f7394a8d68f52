import pyarrow as pa
import pytest

from orchestrator.data.io import Chunk
from orchestrator.data.io.read_ahead import read_ahead
from orchestrator.errors import InputError

CHUNKS = [Chunk.of(pa.table({"x": [number]})) for number in range(5)]


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_the_chunks_come_in_order_and_an_error_after_them(count):
    def failing():
        yield from CHUNKS[:count]
        raise InputError("row 7")

    assert list(map(id, read_ahead(iter(CHUNKS[:count])))) == list(map(id, CHUNKS[:count]))
    received = []
    with pytest.raises(InputError, match="row 7"):
        for chunk in read_ahead(failing()):
            received.append(chunk.table["x"][0].as_py())
    assert received == list(range(count))


def test_a_look_at_the_first_chunk_reads_no_other():
    source = iter(CHUNKS)
    assert next(read_ahead(source)) is CHUNKS[0]
    assert next(source) is CHUNKS[1]
