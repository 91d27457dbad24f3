"""Measure the privacy loss of a release, by telling neighbouring data sets apart from the models that they give.

Run with `python -m benchmarks.simulations.privacy_loss`. The figure is a lower bound on epsilon, at 99% confidence: a
correct mechanism stays under its stated epsilon. All data is synthetic.
"""

from icu_fairness_support.simulations.privacy_loss import (
    NEIGHBOURING_DATASETS,
    estimate_diffprivlib_loss,
    estimate_release_loss,
)

if __name__ == "__main__":
    print("Measured loss at a stated epsilon of 1: release, and diffprivlib at data_norm=30 (synthetic data)")
    for case in NEIGHBOURING_DATASETS:
        release_loss = estimate_release_loss(case, 1.0, 10_000)
        library_loss = estimate_diffprivlib_loss(case, 1.0, 10_000)
        print(f"  {release_loss:5.2f}  {library_loss:5.2f}  {case}")
