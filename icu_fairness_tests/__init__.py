import os

from icu_fairness.pipeline.garbage_collection import reduce_gc_frequency

# The tests run in several processes, so more threads or workers in each would only fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")
reduce_gc_frequency()
