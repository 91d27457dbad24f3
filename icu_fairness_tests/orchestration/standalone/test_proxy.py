"""The proxy of `serve` serves the files in reports/, and no other file."""

import contextlib
import http.client
import socket
import threading

import pytest
import uvicorn

from icu_fairness.orchestration.standalone.proxy import HOST, create_proxy_app
from icu_fairness_support.dagster_server import find_free_port


@contextlib.contextmanager
def run_proxy(reports_directory):
    """Yield a function that requests a path without normalizing it. No Dagster webserver is running upstream."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
        server = uvicorn.Server(uvicorn.Config(create_proxy_app(reports_directory, find_free_port()), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()

        def send_get(path, host="localhost:8000"):
            with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=30)) as connection:
                connection.request("GET", path, headers={"Host": host})
                response = connection.getresponse()
                return response.status, response.read().decode(), response.headers

        try:
            yield send_get
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def send_get(tmp_path_factory):
    study_directory = tmp_path_factory.mktemp("study")
    public_paths = ["reports/index.html", "reports/0001/report.html"]
    private_paths = [
        "store/rows.csv",
        "reports-old/rows.csv",
        "reports/.had-ledger",
        "reports/.unfinished-1/index.html",
    ]
    for name in public_paths + private_paths:
        (study_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (study_directory / name).write_text(name if name in public_paths else "private")
    for link, target in {"rows.csv": "../store/rows.csv", "store": "../store", "ledger": ".had-ledger"}.items():
        (study_directory / "reports" / link).symlink_to(target)
    with run_proxy(study_directory / "reports") as send_get:
        yield send_get


def test_reports_root_serves_index(send_get):
    assert send_get("/reports")[2]["Location"] == "/reports/"
    assert send_get("/reports/")[:2] == (200, "reports/index.html")


def test_report_is_served_with_no_cache_header(send_get):
    status, text, headers = send_get("/reports/0001/report.html")
    assert (status, text, headers["Cache-Control"]) == (200, "reports/0001/report.html", "no-cache")


@pytest.mark.parametrize(
    "path",
    [
        "../store/rows.csv",
        "%2e%2e/store/rows.csv",
        "..%2fstore%2frows.csv",
        "0001/../../store/rows.csv",
        "../reports-old/rows.csv",
        "rows.csv",
        "store/rows.csv",
        ".had-ledger",
        "%2ehad-ledger",
        "ledger",
        ".unfinished-1/",
        ".unfinished-1/index.html",
        "0001/",
        "index.html%00",
    ],
)
def test_outside_path_hidden_file_or_directory_listing_returns_404(send_get, path):
    assert send_get(f"/reports/{path}")[:2] == (404, "Not Found")


@pytest.mark.parametrize("path", ["/reports/", "/graphql"])
def test_non_loopback_host_header_returns_400(send_get, path):
    assert [send_get(path, host)[0] for host in ("hospital.example", "localhost.example:3000")] == [400, 400]


def test_loopback_host_header_is_accepted_with_any_port(send_get):
    assert {send_get("/reports/", host)[0] for host in ("127.0.0.1:9", "localhost", "[::1]:9")} == {200}


def test_proxy_responds_before_first_audit_and_before_dagster_starts(tmp_path):
    with run_proxy(tmp_path / "reports") as send_get:
        assert (send_get("/reports/")[0], send_get("/")[0]) == (404, 503)
