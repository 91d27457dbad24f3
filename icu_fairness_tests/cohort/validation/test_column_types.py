"""cohort.sql compares numbers and times as what they are, and every row that is lost or invalid is accounted for."""

import uuid

import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness.errors import flatten_errors
from icu_fairness.types.messages import Code
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays, load_cohort_from_files

STAY_COUNT = 400
DEATH_JOIN_SQL = "select stays.* from stays left join other using (stay)"
DEATH_QUERIES = [
    DEATH_JOIN_SQL,
    "select *, stay in (select stay from other) as is_listed from stays",
    "select *, exists (from other o where o.stay = s.stay) as is_listed from stays s",
]


@pytest.fixture
def write_study(tmp_path):
    """A function that writes the tables "stays" and "other", and returns the study's directory."""

    def write_tables(stays, other=None, sql=None, other_settings=None, other_suffix="csv", **settings):
        study = StudyDirectory(tmp_path / "study").update_settings(tables={"stays": {"files": "stays"}}, **SCORE_ONLY)
        stays.to_csv(study.workspace.extracts_directory / "stays.csv", index=False)
        if other is not None:
            writer = {"csv": other.to_csv, "parquet": other.to_parquet, "xlsx": other.to_excel}[other_suffix]
            writer(study.workspace.extracts_directory / f"other.{other_suffix}", index=False)
            study.update_settings(tables={"other": {"files": "other", **(other_settings or {})}}, cohort={"sql": sql})
        return study.update_settings(**settings)

    return write_tables


def list_note_codes(study):
    return [note.code for note in load_cohort_from_files(study.path)[0].notes]


def build_repeated_rows(stays, positions):
    return pd.concat(pd.DataFrame({"stay": stays["stay"], "position": item, "value": 1}) for item in positions)


FIRST_ROW_QUERIES = [
    "from stays join other using (stay) qualify row_number() over (partition by stay order by position) = 1",
    "select *, (select arg_min(value, position) from other where other.stay = stays.stay) as first from stays",
    "with a as (select stay, position as p from other) "
    "from stays join (select stay, min(p) from a group by 1) using (stay)",
    "select distinct on (stay) * from stays join other using (stay) order by stay, position",
    *(
        f"select stays.* from stays join ({query}) using (stay)"
        for query in [
            "select distinct on (stay) stay, position from other order by 1, 2",
            "select distinct on (stay) * from other order by all",
            "select stay, min(p) from (select stay, position as p from other union all select 'a', null) group by 1",
            "with a(stay, p) as (select stay, position from other) select stay, min(p) from a group by 1",
            "select stay, min(p) from (select * rename (position as p) from other) group by 1",
            "select stay, arg_min(value, (coalesce(position, '0'), stay)) from other group by 1",
        ]
    ),
]


@pytest.mark.parametrize(
    ("sql", "positions", "type_key"),
    [
        *((sql, [60, 480, 1020], "numbers") for sql in FIRST_ROW_QUERIES),
        (FIRST_ROW_QUERIES[0], ["31/01/2024", "01/02/2024"], "dates"),
        (FIRST_ROW_QUERIES[0], ["2024-11-03 01:30-04:00", "2024-11-03 01:10-05:00"], "dates"),
    ],
)
def test_ordering_as_text_is_blocked(write_study, assert_blocked_until_accepted, sql, positions, type_key):
    stays = generate_stays(STAY_COUNT)
    study = write_study(stays, build_repeated_rows(stays, positions), sql)
    assert_blocked_until_accepted(study, '"position" of extracts/other.csv', f"List it in {type_key}")


@pytest.mark.parametrize(
    ("sql", "positions"),
    [
        (FIRST_ROW_QUERIES[0], ["060", "480"]),
        (FIRST_ROW_QUERIES[0], ["2024-01-31", "2024-02-01"]),
        (FIRST_ROW_QUERIES[0], ["b", "a10", "a9"]),
        (FIRST_ROW_QUERIES[0].replace("by position", "by position::int"), [60, 1020]),
        ("from stays join other using (stay) where position = '60' order by position", [60, 1020]),
    ],
)
def test_harmless_ordering_is_not_blocked(write_study, sql, positions):
    stays = generate_stays(STAY_COUNT)
    assert (
        len(load_cohort_from_files(write_study(stays, build_repeated_rows(stays, positions), sql).path)[1].rows)
        == STAY_COUNT
    )


def test_times_in_two_formats_are_not_compared_as_text(write_study, assert_blocked_until_accepted):
    stays = generate_stays(STAY_COUNT).assign(start="2024-05-26T12:00")
    other = pd.DataFrame({"stay": stays["stay"], "scored": "2024-05-26 15:00"})
    study = write_study(stays, other, "from stays join other using (stay) where scored <= start")
    assert_blocked_until_accepted(study, "List it in dates")


def test_last_column_of_asof_join_need_not_match(write_study):
    stays = generate_stays(STAY_COUNT)
    other = pd.DataFrame({"stay": stays["stay"], "day": stays["day"] - pd.Timedelta(hours=1)})
    study = write_study(stays, other, "from stays asof join other using (stay, day)", {"dates": ["day"]})
    assert len(load_cohort_from_files(study.path)[1].rows) == STAY_COUNT


def test_day_numbers_from_1960_give_warning(write_study):
    study = write_study(generate_stays(STAY_COUNT).assign(day=23_450), cohort={"date": "day"})
    assert Code.DATES_TOO_OLD in list_note_codes(study)


@pytest.mark.parametrize(("template", "numbers"), [("{}", ["patient"]), ("{}.0", [])])
def test_long_patient_identifier_as_float_is_rejected(write_study, template, numbers):
    stays = generate_stays(STAY_COUNT).assign(patient=[template.format(10**17 + index) for index in range(STAY_COUNT)])
    study = write_study(stays, tables={"stays": {"numbers": ["age", "risk", *numbers]}})
    with pytest.raises(InputError, match="too long for a float"):
        load_cohort_from_files(study.path)


@pytest.mark.parametrize(("zone", "expected_day"), [(None, "2024-02-01"), ("America/Sao_Paulo", "2024-01-31")])
def test_day_of_instant_is_in_zone_of_study(write_study, zone, expected_day):
    study = write_study(generate_stays(STAY_COUNT).assign(day="2024-02-01T11:00+10:00"), schedule={"timezone": zone})
    study.update_settings(cohort={"date": "day"})
    assert set(load_cohort_from_files(study.path)[0].labelled.stays.day) == {np.datetime64(expected_day)}


def test_instants_beside_local_times_need_zone(write_study):
    stays = generate_stays(STAY_COUNT).assign(day="2024-02-01 09:00")
    other = pd.DataFrame({"stay": stays["stay"], "scored": "2024-02-01T12:00Z"})
    study = write_study(stays, other, "from stays join other using (stay) where scored = day", {"dates": ["scored"]})
    with pytest.raises(InputError, match=r'"scored" of extracts/other\.csv has UTC offsets.*timezone ='):
        load_cohort_from_files(study.path)
    study.update_settings(schedule={"timezone": "America/Sao_Paulo"})
    assert len(load_cohort_from_files(study.path)[1].rows) == STAY_COUNT


@pytest.mark.parametrize("respell", [str.upper, lambda text: "0x" + text.replace("-", ""), "{{{}}}".format])
@pytest.mark.parametrize("sql", DEATH_QUERIES)
def test_uuid_in_two_spellings_is_blocked(write_study, assert_blocked_until_accepted, respell, sql):
    stays = generate_stays(STAY_COUNT)
    stays["stay"] = [str(uuid.uuid5(uuid.NAMESPACE_OID, stay)) for stay in stays["stay"]]
    other = pd.DataFrame({"stay": [*stays["stay"][:50], *map(respell, stays["stay"][50:60])]})
    assert_blocked_until_accepted(write_study(stays, other, sql), "UUIDs")


@pytest.mark.parametrize(
    ("first_identifier", "dtype", "suffix"),
    [(10**16, "float64", "parquet"), (2 * 10**7, "float32", "parquet"), (10**15, "float64", "xlsx")],
)
def test_identifier_too_long_for_its_float_is_rejected(write_study, first_identifier, dtype, suffix):
    stays = generate_stays(STAY_COUNT).assign(stay=first_identifier + 3 * np.arange(STAY_COUNT))
    study = write_study(stays, stays[["stay"]][:60].astype(dtype), DEATH_JOIN_SQL, other_suffix=suffix)
    with pytest.raises(InputError, match=rf'other\.{suffix}, column "stay" has identifiers that were rounded'):
        load_cohort_from_files(study.path)


@pytest.mark.parametrize(("unmatched_count", "has_warning"), [(5, False), (40, True), (4_000, True)])
@pytest.mark.parametrize("sql", DEATH_QUERIES)
def test_joined_rows_without_stay_give_warning(write_study, unmatched_count, has_warning, sql):
    stays = generate_stays(STAY_COUNT)
    other = pd.DataFrame({"stay": [*stays["stay"][:60], *(f"x{index}" for index in range(unmatched_count))]})
    assert (Code.ROWS_FIND_NO_STAY in list_note_codes(write_study(stays, other, sql))) == has_warning


@pytest.mark.parametrize(("scale", "flag"), [("probability", 1), ("percent", 100), ("percent", 1)])
def test_flag_declared_as_risk_is_rejected(write_study, scale, flag):
    stays = generate_stays(STAY_COUNT)
    (name,) = SCORE_ONLY["scores"]
    study = write_study(
        stays.assign(risk=flag * (stays["risk"] > 0.2)),
        scores={name: {"scale": scale, "threshold": 0.2 if scale == "probability" else 20}},
    )
    with pytest.raises(InputError, match=f'is a flag and not a risk. Set scale = "points" and threshold = {flag}'):
        load_cohort_from_files(study.path)


@pytest.mark.parametrize(("column", "value"), [("outcome", "zqvalue"), ("risk", 7.0)])
def test_invalid_cohort_value_names_file_and_line(write_study, column, value):
    stays = generate_stays(STAY_COUNT).astype({"outcome": "str"})
    stays.loc[[10, 20], column] = value
    study = write_study(stays)
    path = study.workspace.extracts_directory / "stays.csv"
    path.write_text("A title\n" + path.read_text())
    with pytest.raises(InputError, match=r"such as extracts/stays\.csv, line 13") as raised:
        load_cohort_from_files(study.path)
    (error,) = flatten_errors(raised.value)
    assert list(error.rows["_source"]) == ["extracts/stays.csv, line 13", "extracts/stays.csv, line 23"]


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("day < current_date", "reads the clock with current_date"),
        ("day < NOW()", "reads the clock with now"),
        ("age(day) > interval 1 day", "reads the clock with age"),
        ("day.age() > interval 1 day", "reads the clock with age"),
        ("random() < 0.5", "draws at random with random"),
        ("true using sample 50%", "draws at random with sample"),
        (" + ".join(["age"] * 1_100) + " > 0", "limit of 1,000 levels"),
        (" + ".join(["age"] * 3_000) + " > 0", "limit of 1,000 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_unrepeatable_or_too_deep_sql_is_rejected(write_study, condition, cause):
    study = write_study(generate_stays(STAY_COUNT), cohort={"sql": f"from stays where {condition}"})
    with pytest.raises(InputError, match=cause):
        load_cohort_from_files(study.path)


def test_sum_of_300_terms_is_run(write_study):
    stays, total = generate_stays(STAY_COUNT), " + ".join(["age"] * 300)
    study = write_study(
        stays, cohort={"sql": f"select * replace (({total}) / 300 as age) from stays where {total} > 0"}
    )
    assert list(load_cohort_from_files(study.path)[1].rows["age"]) == pytest.approx(list(stays["age"]))
