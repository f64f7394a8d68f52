"""Callbacks that report for the training loops of other libraries, none of which is required."""
