"""Reading tables as people's tools save them, in chunks of bounded size."""

from orchestrator.data.io.chunk import Chunk
from orchestrator.data.io.files import format_of
from orchestrator.data.io.options import FORMAT, ReadOptions
from orchestrator.data.io.source import Part, TableSource, open_table

__all__ = ["FORMAT", "Chunk", "Part", "ReadOptions", "TableSource", "format_of", "open_table"]
