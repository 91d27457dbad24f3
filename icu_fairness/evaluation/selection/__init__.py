"""Compare other models with the audited model, and recommend a mitigation if the gate fails.

- comparison: paired differences between a model and the audited model, on the same stays.
- method_selection: select a mitigation on the training set, and confirm it on the test set.
- recommendation: turn the gate's state and the selection into the advice.
- score_comparison: test whether switching to another score would benefit or harm any group.
"""
