"""Every guess about a training script: how it takes its settings, and what it reports."""
