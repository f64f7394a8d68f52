"""A trained model, in a format that other tools read."""
