"""From predictions to publishable results: metrics, the gate, the recommendation and disclosure control.

The modules run in this order:

1. analysis_sets: select the stays behind each table. groups partitions each set by attribute.
2. model_evaluation: evaluate the audited model. For that,
   - metrics estimates each metric and gap, with its confidence interval, from the statistics in group_predictions;
   - disparities tests each gap, with the Bonferroni correction over the gaps;
   - gate_evaluation measures the whole period, the recent window and each scenario for the overdue outcomes;
   - gate/ turns the tests into passed, failed or undecided. gate/alpha_spending spends alpha over repeated audits.
3. evaluate: once the mitigations are fitted, evaluate every model, and collect the exact_results of
   - selection/: paired comparisons with the audited model, and the recommendation;
   - cohort_profile: descriptive statistics by group;
   - diagnostics/: the subgroup search, and the attribution of failed gaps to features;
   - curves: calibration curves, the decision curve and the threshold sweep.
4. disclosure/: suppress small cells, round the figures, and add the result_metadata. Only its output is published.

privacy_curve evaluates the differentially private models separately, and its results also pass through disclosure/.
Every verdict is computed from exact values, before suppression and rounding.
"""
