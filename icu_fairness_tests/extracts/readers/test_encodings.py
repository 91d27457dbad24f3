import gzip
import random

import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import read_file
from icu_fairness.extracts.readers.encodings import TEXT_ENCODINGS, detect_encoding
from icu_fairness.study import Table
from icu_fairness_support.extract_files import write_dbf

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
DBASE_ENCODINGS = ["utf-8", "latin-1"]  # where the header has no code page
LABELS = {
    "Portuguese": ["indígena", "São João", "não informado", "ÓBITO", "INFECÇÃO", "Conceição do Araguaia", "1ª"],
    "one accented letter": ["é"],
    "one accent in many rows": ["branca"] * 500 + ["indígena"] + ["parda"] * 500,
    "symbols": ["µ±°", "½¼¾", "§¶©®", "ºª²³"],
    "only accents": ["ãõçáéíóúâêô"] * 20,
    "the name of another encoding": ["charset=cp1252", "coding: latin-1", "indígena"],
    "ASCII": ["white"],
}
ACCENTED_CSV = "id,label\n" + "".join(f"{number},indígena\n" for number in range(30))
CORRUPT_UTF8 = ACCENTED_CSV.encode().replace("7,indí".encode(), b"7,ind\xc3", 1)


def format_csv(labels):
    return "label,id\n" + "".join(f"{label},{number}\n" for number, label in enumerate(labels))


def read_labels(path, encoding=None):
    table = Table(files="t", encoding=encoding)
    return read_file(ExtractFile("t", "", path, path.name, 0, 0), table)["label"].to_pylist()


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "t.csv"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("case", LABELS)
def test_undeclared_text_encoding_is_detected(csv_path, case, encoding):
    csv_path.write_bytes(format_csv(LABELS[case]).encode(encoding))
    assert read_labels(csv_path) == LABELS[case]


@pytest.mark.parametrize("encoding", DBASE_ENCODINGS)
@pytest.mark.parametrize("case", LABELS)
def test_undeclared_dbase_encoding_is_detected(tmp_path, case, encoding):
    write_dbf(pd.DataFrame({"label": LABELS[case]}), tmp_path / "t.dbf", encoding)
    assert read_labels(tmp_path / "t.dbf") == LABELS[case]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encoding_of_gzip_file_is_detected(tmp_path, encoding):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(format_csv(LABELS["Portuguese"]).encode(encoding)))
    assert read_labels(tmp_path / "t.csv.gz") == LABELS["Portuguese"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("id_column", ["id", "nº_"])
def test_byte_order_mark_is_detected(csv_path, encoding, newline, id_column):
    text = format_csv(LABELS["Portuguese"]).replace("id", id_column, 1).replace("\n", newline)
    csv_path.write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_labels(csv_path) == LABELS["Portuguese"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_only_accent_at_end_of_large_file_is_decoded(csv_path, encoding):
    # With three columns, the file takes the fast path.
    ascii_lines = f"{'x' * 1_000},1,2\n" * 10_000
    csv_path.write_bytes(f"label,id,code\n{ascii_lines}indígena,1,2\n".encode(encoding))
    assert read_labels(csv_path)[-1] == "indígena"


@pytest.mark.parametrize(("candidates", "single_byte"), [(TEXT_ENCODINGS, "cp1252"), (DBASE_ENCODINGS, "latin-1")])
@pytest.mark.parametrize("is_utf8", [True, False])
def test_random_text_round_trips(candidates, single_byte, is_utf8):
    rng = random.Random(0)
    alphabet = "abcXYZ019,;\n\t\x01-_%" + bytes(range(0xA0, 0x100)).decode(single_byte)
    for length in [*range(50), *range(50, 5_000, 50)]:
        text = "".join(rng.choices(alphabet, k=length)) + "é"  # as a single byte, it is never valid UTF-8
        content = text.encode("utf-8" if is_utf8 else single_byte)
        assert content.decode(detect_encoding(content, candidates)) == text


@pytest.mark.parametrize(
    ("actual_encoding", "declared_encoding"),
    [("cp850", "cp850"), ("utf-8-sig", "utf-8"), ("utf-16-le", "utf-16-le"), ("utf-16", "utf-16")],
)
def test_declared_encoding_is_used(csv_path, actual_encoding, declared_encoding):
    csv_path.write_bytes(format_csv(LABELS["Portuguese"]).encode(actual_encoding))
    assert read_labels(csv_path, declared_encoding) == LABELS["Portuguese"]


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        pytest.param(CORRUPT_UTF8, "utf-8", "line 9 has a character", id="corrupt UTF-8"),
        pytest.param(ACCENTED_CSV.encode("cp1252"), "utf-8", "line 2 has a character", id="wrong declaration"),
        pytest.param(ACCENTED_CSV.encode("utf-16")[:-3], "utf-16", "line 31 has a character", id="truncated UTF-16"),
        pytest.param(ACCENTED_CSV.encode("utf-16-le"), "utf-16", "line 1 has a character", id="no byte-order mark"),
        pytest.param(ACCENTED_CSV.encode("utf-16")[:-3], None, "line 31 has a character", id="undeclared truncated"),
        pytest.param(ACCENTED_CSV.encode("utf-16-le"), None, "it is not text", id="undeclared, no byte-order mark"),
        pytest.param(b"id,label\n1,ind\x81gena\n", None, "it is not valid in any of", id="no candidate"),
        pytest.param(CORRUPT_UTF8, None, "line 9 has a character", id="undeclared corrupt UTF-8"),
        pytest.param(b"\xef\xbb\xbf" + ACCENTED_CSV.encode("cp1252"), None, "line 2 has", id="wrong byte-order mark"),
        pytest.param(ACCENTED_CSV.encode() + b"99,ind\xedgena\n" * 90, None, "line 32 has", id="concatenated files"),
    ],
)
def test_decoding_error_names_file_and_key_but_no_cell(csv_path, content, encoding, cause):
    csv_path.write_bytes(content)
    with pytest.raises(InputError, match=rf"t\.csv: {cause}.* the table's encoding in study\.toml") as raised:
        read_labels(csv_path, encoding)
    assert "gena" not in str(raised.value)
