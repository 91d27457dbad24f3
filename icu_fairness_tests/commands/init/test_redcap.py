import pytest

from icu_fairness_support.studies import generate_stays


@pytest.mark.parametrize("uses_labels", [False, True], ids=["raw export", "labelled export"])
def test_repeat_rows_are_dropped_and_checkboxes_form_one_attribute(draft_study, redcap_export, uses_labels):
    export, choices = redcap_export, ["1", "2"]
    if uses_labels:
        choices = ["white", "o'odham"]
        headers = {f"race___{code}": f"Race (choice={choice})" for code, choice in enumerate([*choices, "other"], 1)}
        export[list(headers)] = export[list(headers)].replace({"1": "Checked", "0": "Unchecked"})
        export = export.rename(columns=headers | {"redcap_repeat_instance": "Repeat Instance"})
    draft = draft_study({"export.csv": export})
    assert draft.settings["cohort"]["stay"] == "record_id"
    assert list(draft.settings["groups"]) == ["sex", "age", "race"]
    cohort = draft.load_cohort()
    assert (len(cohort.labelled.y_true), len(cohort.pending)) == (600, 0)
    assert "lactate" not in cohort.labelled.stays.features
    group_sizes = cohort.labelled.stays.groups["race"].value_counts().to_dict()
    assert group_sizes == dict.fromkeys([*choices, "+".join(choices), "unknown"], 150)


def test_sql_is_todo_when_outcome_is_on_repeated_form(draft_study, redcap_export):
    export = redcap_export.assign(outcome=redcap_export["redcap_repeat_instance"].map({1: "home", 2: "death"}))
    assert draft_study({"export.csv": export}).settings["cohort"]["sql"] == "TODO"


def test_sql_is_todo_when_export_has_row_per_event(draft_study, redcap_export):
    export = redcap_export.assign(redcap_event_name=redcap_export["redcap_repeat_instance"].fillna(0))
    export = export.drop(columns=["redcap_repeat_instrument", "redcap_repeat_instance"])
    assert draft_study({"export.csv": export}).settings["cohort"]["sql"] == "TODO"


def test_single_checkbox_is_only_suggested_as_attribute(draft_study):
    draft = draft_study({"stays.csv": generate_stays(300).assign(race___5=[0, 1] * 150)})
    assert list(draft.settings["groups"]) == ["sex", "age"]
    assert '# column = "race___5"' in draft.text
