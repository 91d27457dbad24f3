"""Statistical disclosure control: the one pass between the exact results and everything that leaves store/.

- policy: the rules. `DisclosurePolicy` suppresses small cells (below the study's min_cell) and rounds the rest.
- differencing: secondary suppression, of the groups from which a small cell could be derived by subtraction.
- suppression: the entry point. `apply_disclosure_control` applies the policy to every table of an audit.
- cohort_counts, privacy_curve: apply the policy to the cohort's counts and to the privacy curve.

Before any metric is computed, evaluation/analysis_sets.py excludes the few stays that totals by group would isolate.
"""
