"""From prepared shards to batches: their order, in memory or streamed."""
