"""The IO manager, which passes values between assets through the artifact cache in store/work/."""

from typing import Any

import dagster as dg

from icu_fairness.orchestration.redaction import call_with_redaction
from icu_fairness.orchestration.resources import StudyRun


class ArtifactIOManager(dg.IOManager):
    """Loading an input that is stale for the run's files and study fails, so a report cannot mix two cohorts."""

    def __init__(self, run: StudyRun) -> None:
        self._run = run

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        call_with_redaction(self._run, lambda: self._run.artifacts.save_value(context.asset_key.to_user_string(), obj))

    def load_input(self, context: dg.InputContext) -> Any:
        return call_with_redaction(
            self._run, lambda: self._run.artifacts.load_value(context.asset_key.to_user_string())
        )


@dg.io_manager(required_resource_keys={"run"}, description="Keeps each asset's value in store/work/.")
def artifact_io_manager(context: dg.InitResourceContext) -> ArtifactIOManager:
    return ArtifactIOManager(context.resources.run)
