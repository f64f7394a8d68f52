"""Splitting and encoding the data once, into cached shards."""
