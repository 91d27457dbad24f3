import sys
from types import ModuleType

from threadpoolctl import threadpool_info, threadpool_limits

from icu_fairness.pipeline import thread_limits


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info()}


def test_limit_applies_only_inside_the_context():
    with threadpool_limits(2):
        with thread_limits.limit_to_one_thread():
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}


def test_libraries_are_scanned_again_after_an_import(monkeypatch):
    with thread_limits.limit_to_one_thread():
        scan_count = thread_limits._find_thread_pools.cache_info().misses
    monkeypatch.setitem(sys.modules, "new_module", ModuleType("new_module"))
    with thread_limits.limit_to_one_thread():
        assert thread_limits._find_thread_pools.cache_info().misses == scan_count + 1
