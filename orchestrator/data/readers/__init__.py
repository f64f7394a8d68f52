"""Reading tables as people's tools save them, in chunks of bounded size."""

from orchestrator.data.readers.chunk import Chunk
from orchestrator.data.readers.files import is_table
from orchestrator.data.readers.options import ReadOptions
from orchestrator.data.readers.source import Part, TableSource, open_table

__all__ = ["Chunk", "Part", "ReadOptions", "TableSource", "is_table", "open_table"]
