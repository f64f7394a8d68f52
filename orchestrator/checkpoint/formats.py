"""The version that every JSON file of the trainer carries."""

FORMAT = 1
