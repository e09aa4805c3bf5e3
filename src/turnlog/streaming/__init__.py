"""Events on their way out: deltas, back-pressure and observers."""
