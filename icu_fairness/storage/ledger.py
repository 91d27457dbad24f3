"""The privacy ledger: the epsilon spent by each release. Epsilons add up, even if the data changes in between."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from sqlite3 import Connection

from icu_fairness.errors import InputError
from icu_fairness.storage.durable_records import LEDGER
from icu_fairness.storage.workspace import Workspace


@dataclass(frozen=True)
class Charge:
    charged_at: str
    epsilon: Decimal
    file: str


def list_charges(workspace: Workspace) -> list[Charge]:
    with LEDGER.open_for_reading(workspace) as database:
        return _read_charges(database)


def check_remaining_budget(previous_charges: list[Charge], epsilon: float, budget: float) -> Decimal:
    """Return the budget that would remain after spending `epsilon`. Raise InputError if it would be negative."""
    remaining_budget = Decimal(repr(budget)) - sum(charge.epsilon for charge in previous_charges)
    if Decimal(repr(epsilon)) > remaining_budget:
        raise InputError(
            f"Epsilon {epsilon:g} is more than the {max(float(remaining_budget), 0):g} that is left of the budget "
            f"of {budget:g}. Nothing was charged."
        )
    return remaining_budget - Decimal(repr(epsilon))


def charge_budget(workspace: Workspace, epsilon: float, budget: float, model_path: Path) -> Decimal:
    """Record that the model at `model_path` spends `epsilon`, and return the remaining budget.

    A charge is never refunded, since a fit that crashed may already have written its model.
    """
    with LEDGER.open_transaction(workspace) as database:
        remaining_budget = check_remaining_budget(_read_charges(database), epsilon, budget)
        row = (datetime.now(UTC).isoformat(timespec="seconds"), repr(epsilon), str(model_path))
        database.execute("insert into charges (charged, epsilon, file) values (?, ?, ?)", row)
    return remaining_budget


def _read_charges(database: Connection) -> list[Charge]:
    rows = database.execute("select charged, epsilon, file from charges order by number")
    return [Charge(charged_at, Decimal(epsilon), file) for charged_at, epsilon, file in rows]
