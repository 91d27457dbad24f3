import traceback

import pytest
import sqlalchemy as sa

import icu_fairness
from icu_fairness import InputError
from icu_fairness.extracts.databases.connections import create_database_engine
from icu_fairness_support.databases import WAREHOUSE_URL_VARIABLE
from icu_fairness_support.studies import invoke_cli


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "WAREHOUSE_URL is not set"),
        ("zqsecret", "is not a URL"),
        ("postgresql://me:zqsecret", "is not a URL"),
        ("zqsecret://me:zqsecret@127.0.0.1/a", "is not a URL"),
        ("oracle+oracledb://me:zqsecret@127.0.0.1/a", 'needs the driver "oracledb"'),
        ("sqlite:///zqsecret.db", "names no SQLite file"),
    ],
)
def test_invalid_url_error_gives_cause_without_url(query_study, monkeypatch, url, cause):
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, url)
    with pytest.raises(InputError, match=cause) as raised:
        icu_fairness.audit(query_study.path)
    assert "zq" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"database": "postgresql://me:zqsecret@host/a"}, "the name of an environment variable"),
        ({"files": "stays"}, "either the key files, or both of the keys database and query"),
        ({"database": None}, "either the key files, or both of the keys database and query"),
    ],
)
def test_invalid_table_source_error_gives_cause_without_url(query_study, table, cause):
    result = invoke_cli("check", query_study.update_settings(tables={"stays": table}).path)
    assert result.exit_code == 2
    assert cause in result.output
    assert "zq" not in result.output


@pytest.mark.parametrize(
    ("url", "expected_option"),
    [
        ("mssql+pyodbc://a@b/c?driver=d&isolation_level=read+committed", {"isolation_level": "READ COMMITTED"}),
        ("oracle+oracledb://a@b/?driver=d&thick_mode=true", {"thick_mode": True}),
    ],
)
def test_url_option_becomes_engine_argument(monkeypatch, url, expected_option):
    monkeypatch.setattr(sa, "create_engine", lambda url, **options: (url, options))  # neither driver is installed
    engine_url, options = create_database_engine(sa.make_url(url), WAREHOUSE_URL_VARIABLE)
    assert (dict(engine_url.query), options) == ({"driver": "d"}, options | expected_option)
