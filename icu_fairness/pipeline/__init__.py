"""The audit pipeline, independent of Dagster: the DAG, stage functions, cache keys, executors and publishing."""
