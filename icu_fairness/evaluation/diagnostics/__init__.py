"""Analyses that locate and explain the audited model's errors. They do not affect the gate.

- binning: discretize attributes and features into conditions.
- subgroup_search: find the conjunctions of conditions in which the model underpredicts, or overpredicts, risk.
- attribution: decompose each failed gap into the contributions of the features.
- site_gaps: estimate the gaps within sites, and find those that the sites account for.
- site_calibration: compare each site's observed and expected events.
"""
