import zipfile

import pytest

from icu_fairness import InputError
from icu_fairness_support.extract_files import read_rows


@pytest.mark.parametrize(
    ("member_names", "message"),
    [(["a.csv", "zq.csv"], "2 files that could be the table"), (["zq.pdf"], "contains no table")],
)
def test_zip_without_exactly_one_table_is_rejected_without_naming_members(tmp_path, member_names, message):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in member_names:
            archive.writestr(name, "stay\n1\n")
    with pytest.raises(InputError, match=message) as raised:
        read_rows(tmp_path / "t.zip")
    assert "zq" not in str(raised.value)
