"""The study's own Dagster instance in store/dagster/, the in-process runner, and the processes of `serve`."""
