"""Methods that add a fairness penalty or constraint to the training objective."""
