"""Audit a hospital's mortality model for gaps between groups."""

from typing import TYPE_CHECKING, Any

from icu_fairness.errors import InputError, RunError, UnfamiliarData

if TYPE_CHECKING:
    from icu_fairness.api import audit, audit_frame, export, predict
    from icu_fairness.commands.audit_result import Audit
    from icu_fairness.commands.demo import synthetic_hospital


__all__ = [
    "Audit",
    "InputError",
    "RunError",
    "UnfamiliarData",
    "audit",
    "audit_frame",
    "export",
    "predict",
    "synthetic_hospital",
]


def __getattr__(name: str) -> Any:
    """Import a public name lazily, so that `import icu_fairness` and `--help` load neither pandas nor SciPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "synthetic_hospital":  # not through `api`, which every audit imports
        from icu_fairness.commands.demo import synthetic_hospital

        return synthetic_hospital
    from icu_fairness import api

    return getattr(api, name)
