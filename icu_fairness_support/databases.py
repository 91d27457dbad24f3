"""Temporary PostgreSQL and MariaDB servers. Each listens on a Unix socket in its directory, and on no port."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

DATABASE_PASSWORD = "zqpassword"

WAREHOUSE_URL_VARIABLE = "WAREHOUSE_URL"
QUERY_TABLE_SETTINGS = {"files": None, "database": WAREHOUSE_URL_VARIABLE, "query": "select * from stays"}


class PostgresServer:
    def __init__(self, bin_directory, directory):
        self._bin_directory, self.directory = bin_directory, directory
        self._account = "nobody" if os.getuid() == 0 else None  # the server refuses to run as root
        if self._account:
            shutil.chown(directory, self._account)
        Path(directory, "password").write_text(DATABASE_PASSWORD)
        login = ["--username=tests", "--auth=scram-sha-256", "--pwfile=password"]
        self._run_program("initdb", *login, "--encoding=UTF8", "--locale=C.UTF-8", "--no-sync")

    def get_url(self, driver="psycopg", password=DATABASE_PASSWORD):
        return f"postgresql+{driver}://tests:{password}@/postgres?host={self.directory}"

    def connect(self):
        return psycopg.connect(
            host=self.directory, user="tests", password=DATABASE_PASSWORD, dbname="postgres", autocommit=True
        )

    def start_server(self):
        self._run_program(
            "pg_ctl", "--options", f"-k {self.directory} -c listen_addresses= -c jit=off", "--wait", "start"
        )

    def stop_server(self):
        self._run_program("pg_ctl", "--mode=immediate", "stop")

    def _run_program(self, program, *arguments):
        command = [self._bin_directory / program, "--pgdata", f"{self.directory}/data", *arguments]
        subprocess.run(command, user=self._account, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def run_postgres():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(Path(initdb).resolve().parent, directory)
        server.start_server()
        try:
            yield server
        finally:
            server.stop_server()


@contextmanager
def run_mariadb():
    """Yield the URL of the empty database "warehouse", for the user "tests"."""
    server_program = shutil.which("mariadbd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not server_program:
        pytest.skip("MariaDB is not installed")
    with tempfile.TemporaryDirectory() as directory:
        socket_path, script_path = Path(directory, "socket"), Path(directory, "setup.sql")
        script_path.write_text(
            "create database warehouse character set utf8mb4;\n"
            f"create user tests@localhost identified by '{DATABASE_PASSWORD}';\n"
            "grant all on warehouse.* to tests@localhost;\n"
        )
        options = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        options += ["--user=root"] if os.getuid() == 0 else []
        subprocess.run(["mariadb-install-db", *options, "--skip-test-db"], check=True, capture_output=True)
        options += ["--skip-networking", f"--socket={socket_path}", f"--init-file={script_path}"]
        with subprocess.Popen([server_program, *options], stderr=subprocess.DEVNULL) as server:
            try:
                while not socket_path.exists():
                    assert server.poll() is None, "MariaDB did not start"
                    time.sleep(0.1)
                yield f"mysql+pymysql://tests:{DATABASE_PASSWORD}@localhost/warehouse?unix_socket={socket_path}"
            finally:
                server.kill()
