"""`orchestrator dashboard`: a live page for a folder of runs. It loads neither Ray nor torch."""
