"""Garbage collector tuning, for the processes that this package starts. A library caller's is never changed."""

import atexit
import gc


def reduce_gc_frequency() -> None:
    """Raise the thresholds: scanning the libraries' million long-lived objects takes a fifth of a small audit."""
    gc.set_threshold(200_000, 10, 10)
    atexit.register(gc.freeze)
