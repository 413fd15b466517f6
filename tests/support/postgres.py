"""A temporary PostgreSQL server that listens only on a Unix socket in its own folder."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg


def _bin_folder():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True), shutil.which("initdb")]
    return next((Path(path).parent for path in found if path), None)


class PostgresServer:
    def __init__(self, *, durable=False):
        self._settings = "" if durable else "-c fsync=off"
        self._num_databases = 0

    @staticmethod
    def is_installed():
        return _bin_folder() is not None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="kerneloracle-pg-"))
        # The server refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run(
            "initdb", "--username=oracle", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale"
        )
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-k {self.folder} -c listen_addresses= {self._settings}"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "--options", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def new_database(self):
        self._num_databases += 1
        name = f"oracle{self._num_databases}"
        with psycopg.connect(
            host=str(self.folder), user="oracle", dbname="postgres", autocommit=True
        ) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://oracle@/{name}?host={self.folder}"

    def _run(self, program, *arguments):
        command = [_bin_folder() / program, "--pgdata", self.folder / "data", *arguments]
        subprocess.run(command, check=True, user=self._user, cwd=self.folder, stdout=subprocess.DEVNULL)
