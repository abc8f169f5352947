"""The incident database across a crash or a stop on a full disk."""

import resource
import shutil
from contextlib import ExitStack, closing, contextmanager

import pytest

from cisa.bus.local import Bus
from cisa.config import Config, Incidents
from cisa.daemon.incident_service import IncidentService
from cisa.daemon.state.directory import StateDirectory
from cisa.daemon.state.disk_reserve import DiskReserve
from cisa.incidents.database import Database
from tests.outputs.factories import build_incident


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def get_restored_ids(database):
    return [incident.id for incident in database.iter_recent_incidents()]


def test_start_on_a_full_disk_restores_the_commits_in_the_write_ahead_log(tmp_path):
    path = tmp_path / "crashed.db"
    with closing(Database(tmp_path / "running.db", Incidents())) as database:
        database.record_change(build_incident("committed"), "opened")
        database.flush()
        for suffix in ("", "-wal"):
            shutil.copy(tmp_path / f"running.db{suffix}", f"{path}{suffix}")
    with limit_file_size(16384):  # less than the shared index of the log
        database = Database(path, Incidents())
        restored_ids = get_restored_ids(database)
    with closing(database):
        assert database.is_failing
        assert restored_ids == ["committed"]
        assert database.last_alert_number == 1
        database.record_change(build_incident("buffered"), "opened")
        database.flush()
        assert get_restored_ids(database) == ["committed", "buffered"]


def test_stop_on_a_full_disk_stores_the_buffered_incidents_in_the_reserved_space(tmp_path, monkeypatch):
    directory = StateDirectory(tmp_path)
    service = IncidentService(Config(), directory, Bus())
    service.database.record_change(build_incident("buffered"), "opened")
    release_space = DiskReserve.release_space
    with ExitStack() as full_disk:
        monkeypatch.setattr(
            DiskReserve, "release_space", lambda self: (release_space(self), full_disk.close())
        )
        full_disk.enter_context(limit_file_size(0))
        with pytest.raises(OSError, match="cannot write"):
            service.database.flush()
        service.close()
    with closing(Database(directory.database_path, Incidents())) as database:
        assert get_restored_ids(database) == ["buffered"]
        assert database.last_alert_number == 1
