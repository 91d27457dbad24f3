"""Synthetic extracts and table definitions in the layouts that hospitals deliver."""

import numpy as np
import pandas as pd

from icu_fairness_support.studies import generate_stays

SIH_SUS_AGES = {("2", 20): 20 / 365.25, ("3", 6): 0.5, ("4", 45): 45, ("4", 67): 67, ("4", 80): 80, ("5", 2): 102}
OMOP_TABLES = {
    "person": """person_id integer not null, gender_concept_id integer not null, year_of_birth integer not null,
        month_of_birth integer, race_concept_id integer not null, ethnicity_concept_id integer not null,
        person_source_value varchar(50)""",
    "visit_occurrence": """visit_occurrence_id integer not null, person_id integer not null,
        visit_concept_id integer not null, visit_start_date date not null, visit_end_date date not null,
        visit_type_concept_id integer not null, admitted_from_concept_id integer, discharged_to_concept_id integer""",
    "death": "person_id integer not null, death_date date not null, cause_concept_id integer",
    "concept_ancestor": "ancestor_concept_id integer not null, descendant_concept_id integer not null",
}

ICU_JOIN_SQL = "select * from stays s left join icu using (stay)"


def generate_sih_sus_admissions(month, count=1500):
    rng = np.random.default_rng(month)
    unit, value = zip(*(list(SIH_SUS_AGES)[n] for n in rng.integers(0, len(SIH_SUS_AGES), count)), strict=True)
    rows = pd.DataFrame(
        {
            "N_AIH": [f"3316{month:02d}{number:07d}" for number in range(count)],
            "IDENT": "1",
            "CNES": rng.choice(["0012345", "2273276"], count),
            "SEXO": rng.choice(["1", "3"], count),
            "COD_IDADE": unit,
            "IDADE": value,
            "RACA_COR": rng.choice(["01", "02", "03", "99"], count),
            "DT_INTER": [f"2016{month:02d}{day:02d}" for day in rng.integers(1, 29, count)],
            "DIAG_PRINC": rng.choice(["S720", "S721", "J189", "I64"], count),
            "PROC_SOLIC": rng.choice(["0408050632", "0303140151"], count),
            "PROC_REA": rng.choice(["0408050632", "0407040102", "0303140151"], count),
            "CAR_INT": rng.choice(["01", "02"], count),
            "ESPEC": rng.choice(["01", "03"], count),
            "COMPLEX": "02",
        }
    )
    rows["MORTE"] = (rng.random(count) < 0.04 + 0.002 * rows["IDADE"]).astype(int)
    rows["COBRANCA"] = np.where(rows["MORTE"], "41", "12")
    continued = rows[:40].assign(IDENT="5", MORTE=0, COBRANCA="21")
    rows = pd.concat([rows, continued, continued])
    return rows.assign(MARCA_UCI="00") if month > 1 else rows  # later files have more columns


def generate_monthly_extracts(month_count=4):
    """Monthly extracts of 300 stays, with numbered identifiers and some laboratory values."""
    rows, rng = generate_stays(300 * month_count), np.random.default_rng(1)
    rows = rows.assign(
        stay=[f"{number:06d}" for number in range(1, len(rows) + 1)],
        patient="00" + rows["patient"].str[3:],
        day=pd.to_datetime([f"2024-{1 + number // 300}-15" for number in range(len(rows))]),
        weight=rng.lognormal(4.3, 0.2, len(rows)).round(1),
        crp=rng.lognormal(1, 1.2, len(rows)).round(2),
        temperature=rng.normal(37, 0.6, len(rows)).round(1),
        smoker=rng.choice(["0", "1"], len(rows), p=[0.8, 0.2]),
    )
    return {f"2024-{month + 1:02d}": rows[300 * month : 300 * (month + 1)].copy() for month in range(month_count)}


def generate_extract_with_pending_stays(seed):
    """Return 600 stays, 10 of them pending, whose identifiers start with "S", `seed` and a hyphen."""
    rows = generate_stays(600, seed=seed)
    rows.loc[:9, "outcome"] = None
    return rows
