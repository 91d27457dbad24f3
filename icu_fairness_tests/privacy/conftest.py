from contextlib import contextmanager

import pytest
from diffprivlib import mechanisms


@pytest.fixture(scope="session")
def record_mechanisms():
    """A context manager that yields a list, and appends to it each diffprivlib mechanism that draws noise."""

    @contextmanager
    def patch_mechanisms():
        used_mechanisms = []

        def wrap_randomise(randomise):
            def record_and_randomise(self, *arguments):
                used_mechanisms.append(self)
                return randomise(self, *arguments)

            return record_and_randomise

        with pytest.MonkeyPatch.context() as patch:
            for mechanism_class in (mechanisms.Vector, mechanisms.Geometric, mechanisms.Exponential):
                patch.setattr(mechanism_class, "randomise", wrap_randomise(mechanism_class.randomise))
            yield used_mechanisms

    return patch_mechanisms
