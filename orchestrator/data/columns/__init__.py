"""Deciding what each column of a table is, and turning its cells into a model's numbers."""

from orchestrator.data.columns.encoder import TableEncoder
from orchestrator.data.columns.fitting import ColumnSpec, fit
from orchestrator.data.columns.keys import label_keys
from orchestrator.data.columns.numerals import numbers
from orchestrator.data.columns.profile import Profile
from orchestrator.data.io.names import match_column

__all__ = ["ColumnSpec", "Profile", "TableEncoder", "fit", "label_keys", "match_column", "numbers"]
