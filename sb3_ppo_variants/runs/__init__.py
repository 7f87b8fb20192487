"""Building, training, resuming and evaluating one run."""
