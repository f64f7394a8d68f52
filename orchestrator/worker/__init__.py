"""What runs on a slot: one trial after another, with or without Ray."""
