from dataclasses import replace

import pytest

from icu_fairness.errors import WorkersLostError
from icu_fairness.mitigations.registry import load_method, select_methods
from icu_fairness.mitigations.runner import predict_test_set, try_fit_method
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.executors import Executor
from icu_fairness.report.messages import render_message


def test_failed_fit_is_reported_without_exception_message(get_scenario):
    def raise_error(*_):
        raise ValueError("row of Mrs Secret")

    scenario, method = get_scenario(1000), replace(load_method("reweighing"), fit=raise_error)
    failure = try_fit_method(method, scenario.training, scenario.baseline, scenario.study)
    output = predict_test_set(method, failure, scenario.features, scenario.study)
    reason = render_message(output.run.summary.reason_code)
    assert output.run.summary.status == "failed"
    assert output.fit_result is None
    assert "ValueError in " in reason
    assert "Secret" not in reason


def test_workers_lost_error_propagates_from_baseline_fit(get_scenario):
    class KilledWorkerExecutor(Executor):
        def submit_task(self, task, *arguments):
            raise WorkersLostError("A worker process was killed.")

    scenario = get_scenario(1000)
    methods = select_methods(scenario.study)
    with pytest.raises(WorkersLostError):
        list(stages.fit_methods(methods, scenario.features, [], scenario.study, KilledWorkerExecutor()))
