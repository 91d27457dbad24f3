"""Studies of the public data sets, from the directory that ICU_FAIRNESS_DATA names."""

import os
import shutil
from pathlib import Path

import pandas as pd

REPOSITORY_ROOT = Path(__file__).parent.parent
DATA_DIRECTORY = Path(os.environ.get("ICU_FAIRNESS_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
_POLISH_MONTHS = ["sty", "lut", "mar", "kwi", "maj", "cze", "lip", "sie", "wrz", "pa?", "lis", "gru"]


def create_public_study(name, path, audit_settings="", model="baseline"):
    """Create a shipped study. `model` is the audited one; the default makes it the paper's audit of a trained model."""
    (path / "extracts").mkdir(parents=True)
    for file in (DATA_DIRECTORY / name).glob("*.csv*"):
        shutil.copyfile(file, path / "extracts" / file.name)
    study_text = (REPOSITORY_ROOT / "data" / name / "study.toml").read_text()
    (path / "study.toml").write_text(f'{study_text}\n[audit]\nmodel = "{model}"\n{audit_settings}\n')
    return path


def create_monthly_stroke_trial(path, audit_settings=""):
    """An empty study for the trial as two keyed tables, and its 65 monthly deliveries as {file name: rows}."""
    rows = pd.read_csv(DATA_DIRECTORY / "stroke-trial/IST.csv.gz", dtype=str, keep_default_na=False)
    rows.insert(0, "id", [f"{number:06d}" for number in rows.index])
    # October's last letter is damaged in the source.
    month = rows["RDATE"].str[:3].map({name: n for n, name in enumerate(_POLISH_MONTHS, 1)}).fillna(10).astype(int)
    extracts = "19" + rows["RDATE"].str[-2:] + month.map("-{:02d}".format)
    study = (REPOSITORY_ROOT / "data/stroke-trial/study.toml").read_text()
    study = study.replace('files = "IST"', 'files = "trial_{extract}"\nkey = ["id"]')
    study = study.replace("[cohort]", '[cohort]\nsql = "from trial left join outcomes using (id)"\nstay = "id"')
    study += (
        f'[tables.outcomes]\nfiles = "outcomes_{{extract}}"\nkey = ["id"]\n[schedule]\nsettle_seconds = '
        f'5\n[audit]\nmodel = "baseline"\n{audit_settings}\n'
    )
    (path / "extracts").mkdir(parents=True)
    (path / "study.toml").write_text(study)
    return [
        {f"trial_{extract}.csv": part.drop(columns="ID14"), f"outcomes_{extract}.csv": part[["id", "ID14"]]}
        for extract, part in rows.groupby(extracts)
    ]


def write_deliveries(path, deliveries):
    for delivery in deliveries:
        for name, rows in delivery.items():
            rows.to_csv(path / "extracts" / name, index=False)
