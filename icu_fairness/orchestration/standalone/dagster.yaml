telemetry:
  enabled: false
nux:
  enabled: false
# What a library prints is not known to be free of patient values.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager
# Runs of one study take turns on its lock, so more at once would only hold memory.
concurrency:
  runs:
    max_concurrent_runs: 2
run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  start_timeout_seconds: 120
  max_runtime_seconds: 21600
  free_slots_after_run_end_seconds: 60
retention:
  sensor:
    purge_after_days:
      skipped: 2
# Of the terminal. The UI shows every event all the same.
python_logs:
  python_log_level: WARNING
