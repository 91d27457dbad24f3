"""The arithmetic of the privacy budget."""

from pathlib import Path

import pytest

from icu_fairness import InputError
from icu_fairness.storage import ledger
from icu_fairness.storage.workspace import Workspace


def test_charge_is_rejected_when_sum_of_charges_exceeds_budget(tmp_path):
    workspace, model_path = Workspace(tmp_path), Path("model.json")
    for _ in range(2):
        ledger.charge_budget(workspace, 0.4, 1, model_path)
    with pytest.raises(InputError, match=r"0\.2 that is left"):
        ledger.charge_budget(workspace, 0.4, 1, model_path)
    assert len(ledger.list_charges(workspace)) == 2
