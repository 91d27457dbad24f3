"""The glossary, which defines every technical term on the page."""

from icu_fairness.report.i18n import tr
from icu_fairness.report.result_view import ResultView
from icu_fairness.study import strip_accents


def build_glossary(view: ResultView) -> list[tuple[str, str]]:
    """Return the (term, meaning) pairs, including the result's metrics, sorted regardless of case and accents."""
    terms = _define_data_terms() | _define_model_terms() | _define_verdict_terms() | _define_mitigation_terms()
    terms |= {definition.label: definition.meaning for definition in view.definitions.values()}
    return sorted(terms.items(), key=lambda entry: strip_accents(entry[0]).lower())


def _define_data_terms() -> dict[str, str]:
    return {
        tr("Attribute"): tr("A trait by which patients are compared, such as sex or age."),
        tr("Case mix"): tr("How old and how ill a group's patients are. It can explain a gap."),
        tr("Comparable patients"): tr("Patients of the two groups whose recorded features are alike."),
        tr("Cohort"): tr("All the stays in the audit, merged from the hospital's extracts."),
        tr("Extract"): tr("One delivery of files from the hospital's systems."),
        tr("Fingerprint"): tr("A short code that changes whenever the data, the study or the program does."),
        tr("Group"): tr(
            'The patients with one value of an attribute. "Unknown" have none, and "other" have a rare one.'
        ),
        tr("Intersection"): tr("The groups of two or three attributes together, such as sex by age."),
        tr("Pending"): tr("The stay's outcome is not known yet, so it is left out of the figures."),
        tr("Recent months"): tr(
            "The latest three months, which are also judged alone so that a new gap is seen early."
        ),
        tr("Reference group"): tr("The group with which the others of its attribute are compared."),
        tr("Site"): tr("The hospital or unit of a stay."),
        tr("Study"): tr("The file that says what to audit, and by which limits."),
        tr("Subgroup"): tr("The patients who meet up to three conditions on their groups and features."),
        tr("Withheld"): tr("The figure is not shown, because it could identify a patient."),
    }


def _define_model_terms() -> dict[str, str]:
    return {
        tr("Alert, flag"): tr(
            "The model's warning that a stay is at high risk. It is false if the outcome does not follow."
        ),
        tr("Baseline"): tr("The model as it is trained with no fix."),
        tr("Calibration"): tr(
            "How well risks match what happens. In a calibrated model, 10 of 100 stays with a "
            "risk of 0.10 have the outcome."
        ),
        tr("Decision curve"): tr("The net benefit at each threshold, beside that of flagging every stay or none."),
        tr("Differential privacy"): tr("Noise in training, which limits what a model can reveal of any one patient."),
        tr("Epsilon"): tr("The limit on what a private model reveals. Lower is more private, and less accurate."),
        tr("Expected"): tr("The number of {events} that the model's risks add up to."),
        tr("Feature"): tr("A column from which the model predicts."),
        tr("Fit"): tr("One training of a model on a set of stays."),
        tr("Fold"): tr(
            "One of several parts of the training set. Out of fold, a stay is predicted by a fit "
            "that did not see its part."
        ),
        tr("Learner"): tr("The kind of model that is trained: logistic regression, or boosted trees."),
        tr("Log-loss"): tr("A measure of how far risks are from outcomes; lower is better."),
        tr("Risk"): tr("The chance of the outcome that the model gives a stay, from 0 to 1."),
        tr("Score"): tr("A risk, or a number of points, that was computed elsewhere and delivered with the data."),
        tr("Seed"): tr("The number that fixes every random choice, so that an audit can be repeated."),
        tr("Sensitivity"): tr("The share of {events} that the model catches. Tables call it recall."),
        tr("Test set"): tr("The patients who are kept out of training, and on whom the methods are compared."),
        tr("Threshold"): tr("The risk at which the model raises an alert."),
        tr("Training set"): tr("The patients from whom a model learns."),
    }


def _define_verdict_terms() -> dict[str, str]:
    return {
        tr("At equal score"): tr(
            "The calibration gap among patients with the same score. It is the same on any scale, so the gate tests it."
        ),
        tr("Breach"): tr(
            "The whole 95% interval is beyond the tolerance, and the gap differs from parity even after allowing for "
            "the number of tests."
        ),
        tr("Failed"): tr(
            "The gate fails if the model does not work, on a breach that the groups' {event} rates do not account for, "
            "and on any breach by a strict attribute."
        ),
        tr("Gap"): tr(
            "The difference, or the ratio, between two groups' figures. The second is usually the reference."
        ),
        tr("Gate"): tr("The audit's answer on the model, and on each attribute: passed, failed or undecided."),
        tr("Harmed"): tr(
            "In a gap that fails the gate: the group that is served worse, or the one whose risks are too high."
        ),
        tr("If calibrated"): tr(
            "The gap that would remain if the risks were right in every group. A gap no larger than that is excused."
        ),
        tr("Inconclusive"): tr("The gap is shown to be neither a breach nor within tolerance. This is not a pass."),
        tr("Interval, range"): tr(
            "The values that fit the data. An interval holds the true figure in 95 audits of 100."
        ),
        tr("Parity"): tr("No gap: a difference of 0, or a ratio of 1."),
        tr("Passed"): tr(
            "The model works, and its gaps in errors, ranking, calibration and score coverage are shown to be within "
            "tolerance, or excused. A pass does not cover groups that are too small to judge, or intersections."
        ),
        tr("Ranking"): tr("The order in which the risks put patients. The AUROC measures how good it is."),
        tr("Strict"): tr("For a strict attribute, calibration excuses no gap."),
        tr("Tolerance, limit"): tr("The largest gap that the study accepts."),
        tr("Undecided"): tr("The gate has neither failed nor passed. It usually needs more {events}."),
        tr("Undefined"): tr("The figure cannot be computed, as when a group has no {events}."),
        tr("Within"): tr("The whole 90% interval is inside the tolerance. The tables show the wider 95% one."),
    }


def _define_mitigation_terms() -> dict[str, str]:
    return {
        tr("AAOD"): tr("The paper's name for the odds difference."),
        tr("At the bedside"): tr("At the moment when a risk is computed for a patient."),
        tr("DI"): tr("The paper's name for the disparate impact."),
        tr("Equal alert load"): tr(
            "The audited model's threshold is moved until it raises as many alerts as the method."
        ),
        tr("Fix, method"): tr("A way to narrow a gap. It is also called a bias mitigation."),
        tr("Levelling down"): tr("Narrowing a gap only by serving the other group worse."),
        tr("Pre-, in- and post-processing"): tr(
            "A fix changes the training data, the training, or the finished model's output."
        ),
    }
