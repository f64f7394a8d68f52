"""Choosing, running and stopping trials."""
