"""Serve the static files in reports/, and build their URLs."""

import os
from pathlib import Path

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

# Without a host or port, so that a URL in a run's metadata works through any tunnel.
REPORTS_URL_PATH = "/reports/"


def get_report_url(audit_id: str) -> str:
    return f"{REPORTS_URL_PATH}{audit_id}/report.html"


class ReportStaticFiles(StaticFiles):
    """Starlette returns 404 for a path outside `reports_directory`, also through a symlink, and lists no directory."""

    def __init__(self, reports_directory: Path) -> None:
        super().__init__(directory=reports_directory, html=True, check_dir=False)
        self._reports_directory = reports_directory

    async def check_config(self) -> None:
        """Skip Starlette's check, since the directory does not exist before the first audit."""

    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        """Treat hidden files, which include the temporary files of a running audit, as missing."""
        full_path, stat = super().lookup_path(path)
        if stat:
            relative_path = Path(full_path).relative_to(self._reports_directory.resolve())
            if any(part.startswith(".") for part in relative_path.parts):
                return "", None
        return full_path, stat

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"  # or a browser may show an earlier audit as the latest
        return response
