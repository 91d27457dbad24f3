"""Limit the threads of the BLAS and OpenMP libraries."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any


def limit_to_one_thread() -> AbstractContextManager[object]:
    """Like `threadpool_limits(1)`, without its scan of the process's memory map on every call."""
    return _find_thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> Any:
    """Scan again whenever `module_count` changes, since an import can load another library."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
