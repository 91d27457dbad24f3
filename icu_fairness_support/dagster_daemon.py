"""An in-process substitute for Dagster's daemon, on a real instance."""

import dagster as dg

from icu_fairness.orchestration import definitions

LOAD_AND_AUDIT_RUNS = [("load_extracts", True), ("audit", True)]


class InProcessDaemon:
    """Evaluates the real sensors and schedule, and executes their run requests."""

    def __init__(self, study_directory, instance):
        self.study_directory, self.instance, self.cursor = study_directory, instance, None
        self.reload_definitions()

    def reload_definitions(self):
        self.defs = definitions.build_definitions(self.study_directory.workspace)

    def evaluate_extract_sensor(self):
        context = dg.build_sensor_context(instance=self.instance, cursor=self.cursor, definitions=self.defs)
        tick = self.defs.resolve_sensor_def("new_extracts").evaluate_tick(context)
        self.cursor = tick.cursor
        return tick

    def evaluate_alert_sensor(self):
        context = dg.build_sensor_context(instance=self.instance, definitions=self.defs)
        self.defs.resolve_sensor_def("alerts").evaluate_tick(context)

    def run_job(self, job, assets=None, tags=None):
        job = self.defs.resolve_job_def(job)
        return job.execute_in_process(instance=self.instance, asset_selection=assets, tags=tags, raise_on_error=False)

    def run_until_idle(self):
        """Return each job that ran with its success, and the sensor's final skip reason."""
        jobs = []
        while (tick := self.evaluate_extract_sensor()).run_requests:
            jobs += [
                (r.job_name, self.run_job(r.job_name, r.asset_selection, r.tags).success) for r in tick.run_requests
            ]
            assert len(jobs) < 10
        return jobs, tick.skip_message

    def evaluate_nightly_schedule(self):
        context = dg.build_schedule_context(instance=self.instance, repository_def=self.defs.get_repository_def())
        return self.defs.resolve_schedule_def("nightly").evaluate_tick(context)
