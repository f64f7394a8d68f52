"""The experiment file: typed sections, YAML, overrides and the search space."""
