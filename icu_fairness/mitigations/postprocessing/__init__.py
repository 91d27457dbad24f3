"""Methods that adjust the risks or thresholds of an existing model or score, by group."""
