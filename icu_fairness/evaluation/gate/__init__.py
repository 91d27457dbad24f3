"""The gate: passed, failed or undecided, from the audited model's gaps and performance.

The modules run in this order:

1. alpha_spending: count the looks (months), and spend alpha on the cumulative test and the recent-window test.
   evaluation/disparities.py then divides each test's alpha among the gaps (Bonferroni).
2. equivalence_test: give each gap a verdict against its tolerance: within, breach or inconclusive.
3. calibrated_rates: estimate each group's rates if the model were calibrated within that group.
4. calibration_adjustment: estimate the observed gap's excess over the calibrated gap. event_rate_adjustment gives a
   recall gap a second excess, over the gap that the event rates account for.
5. gap_decision: combine the verdict and the excess, to decide whether one gap passes or fails.
6. attribute_decision: combine the gaps into a state for each attribute. If it is undecided, sample_size estimates the
   further events and months that a decision requires.
7. performance: test the model over all stays. score_feed watches the latest weeks, which need no outcomes.
8. overall_decision: combine those states. A verdict stands only if it holds in each scenario of overdue_outcomes.
"""
