"""The run folder: its layout, its lock, its journal and what that says."""
