"""The extensions of the files that can be read as a table."""

import re

TEXT_EXTENSIONS = (".csv", ".tsv", ".txt")
WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
SAS_SPSS_STATA_EXTENSIONS = (".sas7bdat", ".xpt", ".sav", ".zsav", ".dta")
BINARY_EXTENSIONS = (*WORKBOOK_EXTENSIONS, ".parquet", ".dbf", ".dbc", *SAS_SPSS_STATA_EXTENSIONS, ".zip")
_SUPPORTED_EXTENSIONS = (*TEXT_EXTENSIONS, *(f"{extension}.gz" for extension in TEXT_EXTENSIONS), *BINARY_EXTENSIONS)

EXTENSION_PATTERN = f"(?:{'|'.join(map(re.escape, _SUPPORTED_EXTENSIONS))})"
SUPPORTED_EXTENSIONS_TEXT = (
    f"{', '.join(TEXT_EXTENSIONS)} (each also with .gz), {', '.join(BINARY_EXTENSIONS[:-1])} or {BINARY_EXTENSIONS[-1]}"
)


def has_supported_extension(name: str) -> bool:
    return name.lower().endswith(_SUPPORTED_EXTENSIONS)
