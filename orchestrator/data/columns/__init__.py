"""From a table's columns to numbers, fitted on the training rows."""
