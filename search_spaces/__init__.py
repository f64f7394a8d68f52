"""The shipped experiments, installed as `orchestrator.search_spaces`."""
