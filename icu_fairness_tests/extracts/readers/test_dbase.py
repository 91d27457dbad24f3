import dbfread
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import read_file
from icu_fairness.study import Table
from icu_fairness_support.extract_files import write_dbf
from icu_fairness_support.public_data import DATA_DIRECTORY

ROWS = pd.DataFrame({"town": ["Niterói", "deleted", "Macaé"], "beds": [111, 222, 333]})


def read_frame(path, **settings):
    return read_file(ExtractFile("t", "", path, path.name, 0, 0), Table(files="t", **settings)).to_pandas()


@pytest.fixture
def datasus_path():
    """A real DATASUS file, of hospital beds."""
    path = DATA_DIRECTORY / "datasus/LTRJ1008.dbc"
    if not path.exists():
        pytest.skip(f"{path} is absent; set ICU_FAIRNESS_DATA to the directory that contains datasus/")
    pytest.importorskip("datasus_dbc")
    return path


@pytest.fixture
def irregular_path(tmp_path):
    """A file with a deleted row, an invalid number, no header terminator and no end-of-file marker."""
    path = tmp_path / "t.dbf"
    write_dbf(ROWS, path)
    content = path.read_bytes().replace(b" deleted", b"*deleted").replace(b"333", b"3x3")
    path.write_bytes(content.replace(b"\r", b"\0")[:-1])
    return path


def test_datasus_file_has_known_totals(datasus_path):
    beds = read_frame(datasus_path, numbers=["QT_EXIST"])
    assert (*beds.shape, beds["cnes"].nunique(), beds["qt_exist"].sum()) == (4494, 27, 629, 55_526)


def test_datasus_cells_equal_those_of_dbfread(datasus_path, tmp_path):
    pytest.importorskip("datasus_dbc").decompress(str(datasus_path), str(tmp_path / "t.dbf"))
    expected = pd.DataFrame(dbfread.DBF(tmp_path / "t.dbf", encoding="latin-1", lowernames=True)).astype(str)
    assert read_frame(datasus_path).fillna("").equals(expected)


@pytest.mark.parametrize(("actual_encoding", "declared_encoding"), [("utf-8", None), ("cp850", "cp850")])
def test_text_is_decoded(tmp_path, actual_encoding, declared_encoding):
    write_dbf(ROWS, tmp_path / "t.dbf", encoding=actual_encoding)
    assert list(read_frame(tmp_path / "t.dbf", encoding=declared_encoding)["town"]) == list(ROWS["town"])


def test_deleted_row_is_skipped_and_terminators_are_optional(irregular_path):
    assert list(read_frame(irregular_path)["town"]) == ["Niterói", "Macaé"]


def test_invalid_number_is_rejected(irregular_path):
    with pytest.raises(InputError, match='row 2, column "beds" is not a number'):
        read_frame(irregular_path, numbers=["beds"])
