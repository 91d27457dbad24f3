"""Synthetic studies exactly as released versions stored them.

Never regenerate an archive. A release that changes a stored format adds a new one.

Each has audits with their reports, a ledger with 0.7 spent of a budget of 1, the released private model, and that
model's risks for the pending stays. That of 0.2.0 also has a compressed audit, an undelivered alert, an export as JSON
and as SQL, and the caches. It lacks only Dagster's storage and the file digests, which hold absolute paths.
"""

import shutil

from icu_fairness.storage.workspace import Workspace
from icu_fairness_support.public_data import REPOSITORY_ROOT

_ARCHIVE_DIRECTORY = REPOSITORY_ROOT / "icu_fairness_tests/released"
AUDIT_IDS = {
    "0.1.0": ["20270104-053453-0001", "20270104-053456-0002"],
    "0.2.0": ["20270109-135618-0001", "20270109-135703-0002", "20270109-135752-0003"],
}


def unpack_study(version, parent_directory):
    shutil.unpack_archive(_ARCHIVE_DIRECTORY / f"study-{version}.zip", parent_directory / "study")
    workspace = Workspace(parent_directory / "study")
    # Simulate a version in which no pickled class has its old module. The same length keeps each pickle well formed.
    for path in workspace.store_directory.glob("work/*.value"):
        path.write_bytes(path.read_bytes().replace(b"icu_fairness.", b"removed_pkgs."))
    return workspace


def read_audit_files(workspace, version):
    return {
        path: path.read_bytes()
        for audit_id in AUDIT_IDS[version]
        for path in (workspace.reports_directory / audit_id).iterdir()
    }
