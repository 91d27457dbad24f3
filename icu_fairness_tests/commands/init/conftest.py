import re
import tomllib

import numpy as np
import pandas as pd
import pytest

from icu_fairness_support.studies import generate_stays, invoke_cli, load_cohort_from_files

_FEATURE_LINE_PATTERN = re.compile(r'(?m)^    # "(.*?)",(.*)$')


class StudyDraft:
    """The study.toml that `icu-fairness init` writes in `path`."""

    def __init__(self, path):
        result = invoke_cli("init", path)
        assert result.exit_code == 0, result.output
        self.path = path
        self.text = (path / "study.toml").read_text(encoding="utf-8")
        self.settings = tomllib.loads(self.text)
        self.remarks_by_feature = dict(_FEATURE_LINE_PATTERN.findall(self.text))

    def fill_placeholders(self, lines, features=None):
        """Rewrite study.toml: each of `lines` replaces its key's TODO, and `features` (default: all) are enabled."""

        def enable_feature(match):
            return match[0].replace("# ", "", 1) if features is None or match[1] in features else match[0]

        text = self.text
        for line in lines:
            text, match_count = re.subn(rf"(?m)^{line.split()[0]} = .*TODO.*$", line, text)
            assert match_count == 1, line
        text = _FEATURE_LINE_PATTERN.sub(enable_feature, text)
        (self.path / "study.toml").write_text(text + "\n[audit]\nmethods = []\n", encoding="utf-8")

    def load_cohort(self, lines=('died = ["death"]', 'survived = ["home"]')):
        self.fill_placeholders(lines)
        return load_cohort_from_files(self.path)[0]


@pytest.fixture(scope="session")
def draft_study(tmp_path_factory):
    """A function that writes DataFrames as the extracts of `path`, by default a new directory, and runs `init`."""

    def create_draft(rows_by_filename, path=None, **csv_options):
        path = path or tmp_path_factory.mktemp("init")
        (path / "extracts").mkdir(exist_ok=True)
        for filename, rows in rows_by_filename.items():
            rows.to_csv(path / "extracts" / filename, index=False, **csv_options)
        return StudyDraft(path)

    return create_draft


@pytest.fixture(scope="session")
def encounters():
    """3,000 stays of 2,500 patients, in the layout of public readmission data sets. Tests must not modify it."""
    stay_count = 3000
    rows, rng = generate_stays(stay_count), np.random.default_rng(1)
    return pd.DataFrame(
        {
            "encounter_id": 2_000_000 + rows.index * 3,
            "number_inpatient": rows.index % 11,
            "patient_nbr": 70_000 + rows.index * 7 % 2500,
            "patient_type_id": rng.integers(1, 4, stay_count),
            "gender": rows["sex"],
            "age": [f"[{decade}-{decade + 10})" for decade in rows["age"].astype(int) // 10 * 10],
            "num_lab_procedures": rng.integers(1, 130, stay_count),
            "number_emergency": rng.poisson(0.5, stay_count),
            "ward_days": rng.integers(0, 15, stay_count),
            "admission_type_id": rng.integers(1, 7, stay_count),
            "numero_leito": rng.integers(1, 15, stay_count),
            "readmitted": rows["outcome"].map({"death": "<30", "home": "NO"}),
        }
    )


@pytest.fixture
def redcap_export():
    """A REDCap export of 600 records, with race as checkboxes, and two rows of a repeated form per record."""
    rows, race = generate_stays(600).drop(columns=["stay", "patient"]), np.arange(600) % 4
    checkboxes = {"race___1": np.isin(race, [0, 2]), "race___2": np.isin(race, [1, 2]), "race___3": race < 0}
    records = rows.assign(**checkboxes).astype(dict.fromkeys(checkboxes, int)).astype(str)
    record_ids = pd.DataFrame({"record_id": rows.index + 1})
    repeats = [
        record_ids.assign(redcap_repeat_instrument="labs", redcap_repeat_instance=instance, lactate=1.5 * instance)
        for instance in (1, 2)
    ]
    export = pd.concat([*repeats, record_ids.join(records)]).astype({"redcap_repeat_instance": "Int64"})
    return export.sort_values("record_id")
