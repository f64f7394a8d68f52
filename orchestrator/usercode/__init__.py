"""The user's code: finding it, importing it, and keeping a copy with the run."""
