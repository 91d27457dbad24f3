"""Import a library that only some formats need."""

import importlib
import sys
from types import ModuleType

from icu_fairness.errors import InputError


def import_optional_dependency(
    library: str, extra: str, max_python_version: tuple[int, int] | None = None
) -> ModuleType:
    """Import `library`. Raises InputError, naming the pip `extra`, if it is not installed or Python is too new."""
    if max_python_version and sys.version_info[:2] > max_python_version:
        version = ".".join(map(str, max_python_version))
        raise InputError(
            f'its format needs the "{extra}" extra, which runs on Python {version} or older. Use such a version.'
        )
    try:
        return importlib.import_module(library)
    except ImportError:
        raise InputError(
            f'its format needs the "{extra}" extra, which is not installed. In the clone of icu-fairness, run: '
            f'pip install ".[{extra}]"'
        ) from None
