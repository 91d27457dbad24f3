"""Stable hashes of stays and patients, and the row order and random draws that are derived from them.

None depends on the file, position or batch in which a row is delivered.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from icu_fairness.cohort.database import open_in_memory_cursor
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.patient_data import Stays

HashArray = NDArray[np.uint64]
_ORDER_KEY_SAMPLE_SIZE = 1_000  # more would be slower, and no harder to guess
# Up to these row counts, the fixed cost of a DuckDB query exceeds what it saves.
_MAX_HASHLIB_ROWS = 10_000
_MAX_LEXSORT_ROWS = 50_000


def hash_rows(rows: pd.DataFrame) -> HashArray:
    """Return 64 bits of the MD5 of each row's values. Unlike a library's own hash, it is stable across versions."""
    if len(rows) <= _MAX_HASHLIB_ROWS and rows.shape[1] == 1 and isinstance(rows.dtypes.iloc[0], pd.StringDtype):
        return _hash_texts(rows.iloc[:, 0].to_numpy(dtype=object, na_value=""))
    columns = {f"c{position}": rows[name] for position, name in enumerate(sorted(rows))}
    cells_sql = ", ".join(f"coalesce({name}::text, '')" for name in columns)
    with open_in_memory_cursor() as database:
        database.register("input_rows", _build_input_table(columns))
        result = database.execute(f"select md5_number_lower(concat_ws(chr(31), {cells_sql})) as hash from input_rows")
        return np.asarray(result.fetchnumpy()["hash"], dtype=np.uint64)


def _build_input_table(columns: dict[str, pd.Series]) -> pa.Table | pd.DataFrame:
    """Return an Arrow table, which DuckDB scans faster, if it reads every column's type from Arrow as from pandas."""
    if all(_is_text(cells.dtype) or cells.dtype in (np.float64, np.uint64) for cells in columns.values()):
        return pa.table({name: pa.array(cells) for name, cells in columns.items()})
    return pd.DataFrame({name: cells.reset_index(drop=True) for name, cells in columns.items()})


def _is_text(dtype: object) -> bool:
    return isinstance(dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype, pd.StringDtype)


def _hash_texts(texts: Iterable[str]) -> HashArray:
    """Return what DuckDB's md5_number_lower does: the last 8 bytes of each digest, as a little-endian integer."""
    digests = b"".join([hashlib.md5(text.encode(), usedforsecurity=False).digest() for text in texts])
    return np.frombuffer(digests, dtype="<u8")[1::2].astype(np.uint64)


def rehash_duplicates(hashes: HashArray, outcomes: IndexArray, sort_keys: pd.DataFrame) -> HashArray:
    """Mix into each hash its number among the rows with that hash and outcome, in the order of `sort_keys`.

    The first keeps its hash. Numbering within an outcome lets a new row leave the others' hashes and outcomes paired.
    """
    rows = np.flatnonzero(pd.Series(hashes).duplicated(keep=False))
    rows = rows[sort_keys.iloc[rows].reset_index(drop=True).sort_values(list(sort_keys)).index]
    numbers = np.zeros(len(hashes), dtype=np.uint64)
    numbers[rows] = pd.Series(rows).groupby([hashes[rows], outcomes[rows]], sort=False).cumcount()
    return hashes ^ _apply_splitmix64(numbers)  # which maps 0 to 0


def derive_order_key(stays: Stays, stay_hash: HashArray, is_labelled: BoolArray) -> str:
    """Return the secret key of the row order: a digest of a sample of stays' hashes, each paired with its values.

    It cannot be rebuilt from the values without the identifiers. It includes no outcome, so that the test set's
    outcomes cannot affect a fit through the order of its rows.
    """
    max_hash = np.sort(stay_hash[is_labelled])[:_ORDER_KEY_SAMPLE_SIZE].max(initial=0)
    is_sampled = is_labelled & (stay_hash <= max_hash)
    values = stays.features if stays.features.shape[1] else stays.scores
    pairs = values[is_sampled].add_prefix("value of ").assign(stay=stay_hash[is_sampled])
    return hashlib.sha256(np.sort(hash_rows(pairs)).astype("<u8").tobytes()).hexdigest()


def apply_order_key(hashes: HashArray, key: str) -> HashArray:
    """Mix `key` into `hashes`, to sort by. Sorted by unkeyed hashes, a row's position could identify it to a worker."""
    for part in np.frombuffer(bytes.fromhex(key), dtype="<u8"):
        hashes = _apply_splitmix64(hashes ^ part)
    return hashes


def sort_row_indices(**columns: HashArray | BoolArray | FloatArray) -> IndexArray:
    """Return the indices that sort stably by `columns`, in order. On many rows, DuckDB is faster than np.lexsort."""
    keys = list(columns.values())
    if len(keys[0]) <= _MAX_LEXSORT_ROWS:
        return np.lexsort(keys[::-1])
    rows = pd.DataFrame(columns, copy=False)
    with open_in_memory_cursor() as database:
        database.register("input_rows", rows.assign(position=np.arange(len(rows))))
        result = database.sql(f"select position from input_rows order by {', '.join(columns)}, position")
        return np.asarray(result.fetchnumpy()["position"], dtype=np.intp)


def draw_uniform_from_hashes(hashes: HashArray, seed: int, purpose: str) -> FloatArray:
    """Return a deterministic uniform number in [0, 1) for each hash, independent across `seed` and `purpose`."""
    salt = np.uint64(int(hashlib.sha256(f"{seed} {purpose}".encode()).hexdigest()[:16], 16))
    return (_apply_splitmix64(hashes ^ salt) >> np.uint64(11)) / 2.0**53


def _apply_splitmix64(hashes: HashArray) -> HashArray:
    """Apply the SplitMix64 finalizer, which is a bijection, to `hashes` in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes
