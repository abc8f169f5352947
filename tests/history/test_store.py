import errno
import ipaddress
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from threading import Event

import numpy as np
import pytest

from cisa.addresses import is_in_networks
from cisa.config import History
from cisa.errors import CisaError
from cisa.history import queries as queries_module
from cisa.history import recorder as recorder_module
from cisa.history import segments
from cisa.history import store as store_module
from cisa.history.filters import ConnectionFilter
from cisa.history.open_segment import END_EVENTS, OUTCOME_EVENTS
from cisa.history.queries import HistoryQueries
from cisa.history.reader import read_frame, read_records
from cisa.history.recorder import Recorder
from cisa.history.store import HistoryStore
from cisa.records import ADDRESS_RESOLUTION, CLOSED, HAS_VOLUME, REVISION, SECOND, VOLUME_SAMPLE, Outcome
from tests.history.traffic import START_TIME, build_events, generate_office_events
from tests.support import ENVIRONMENT

NOW = 1_800_000_000.0
EVERYTHING = ConnectionFilter()


def open_store(state_directory, now=NOW, **settings):
    store = HistoryStore(state_directory / "history", History(**{"max_mb": 16} | settings))
    store.restore_journal(now)
    return store


def store_events(store, events, event_type=OUTCOME_EVENTS, now=NOW):
    store.add_events(events, event_type, now)
    store.save_changes(now)


def parse_networks(*texts):
    return tuple(map(ipaddress.ip_network, texts))


def test_a_connection_is_one_row_with_its_last_outcome_and_totals(tmp_path):
    store = open_store(tmp_path)
    store_events(store, build_events(2, marks=0, outcome=Outcome.UNANSWERED))
    store_events(store, build_events(2, marks=0, outcome=Outcome.UNANSWERED))  # read again after a crash
    store_events(store, build_events(1, marks=REVISION))
    store_events(
        store,
        build_events(1, marks=CLOSED | HAS_VOLUME, dst_bytes=900, outcome=Outcome.UNANSWERED),
        END_EVENTS,
    )
    store_events(store, build_events(1, marks=REVISION, dst_bytes=5), END_EVENTS)  # a progress event
    store_events(store, build_events(1, "10.0.0.7"), END_EVENTS)  # its outcome event was shed
    store_events(store, build_events(1, "10.0.0.8", marks=ADDRESS_RESOLUTION))
    store_events(store, build_events(1, "10.0.0.9", marks=VOLUME_SAMPLE))
    frame = read_frame(tmp_path).select("src_ip", "detail", "dest_bytes", "count")
    assert frame.rows() == [("10.0.0.1", "accepted", 900, 1), ("10.0.0.1", "unanswered", None, 1)]


def test_a_repeated_log_message_adds_to_the_count(tmp_path):
    store = open_store(tmp_path)
    repeated = build_events(1)
    store_events(store, repeated)
    repeated["count"] = 4
    store_events(store, repeated)
    store_events(store, repeated, END_EVENTS)
    assert read_records(tmp_path)["count"].tolist() == [5]


def test_an_end_event_reaches_a_row_from_before_the_last_seal(tmp_path):
    store = open_store(tmp_path)
    store_events(store, build_events(23_000, gap=0.1))
    store_events(store, build_events(1, "10.0.0.9", start=2300, marks=0))
    store_events(store, build_events(1000, start=2300, gap=0.1))
    assert store.segments
    store_events(store, build_events(1, "10.0.0.9", start=2300, src_bytes=77), END_EVENTS)
    assert read_records(tmp_path)["src_bytes"].sum() == 77


def test_a_time_range_is_read_back_unchanged(tmp_path):
    events = generate_office_events(np.random.default_rng(0), 60_000, 0, 1)
    store_events(open_store(tmp_path), events)
    since, until = (datetime.fromtimestamp(START_TIME / SECOND + offset, UTC) for offset in (100, 55_000))
    assert read_records(tmp_path, since, until).tolist() == events[100:55_001].tolist()


def test_a_crash_keeps_the_journal_up_to_its_last_whole_row(tmp_path):
    store_events(open_store(tmp_path), build_events(30_000))
    [path] = (tmp_path / "history").glob("*.journal")
    path.write_bytes(path.read_bytes()[:-100] + bytes(12))
    assert open_store(tmp_path).row_count in (29_998, 29_999)
    assert open_store(tmp_path).row_count == len(read_records(tmp_path))


@pytest.mark.parametrize("is_segment_written", [False, True])
def test_a_crash_while_sealing_neither_loses_nor_repeats_a_row(tmp_path, monkeypatch, is_segment_written):
    def simulate_crash(*arguments, **options):
        if is_segment_written:
            segments.write_segment(*arguments, **options)
        raise SystemExit

    store = open_store(tmp_path)
    store_events(store, build_events(10_000, marks=0))
    monkeypatch.setattr(store_module, "write_segment", simulate_crash)
    with pytest.raises(SystemExit):
        store.seal_segment(NOW)
    assert len(read_records(tmp_path)) == 10_000
    assert open_store(tmp_path).row_count == 10_000


def test_a_corrupt_journal_or_segment_costs_only_its_own_rows(tmp_path):
    store = open_store(tmp_path)
    store_events(store, build_events(50_000))
    first, second = store.segments
    first.path.write_bytes(first.path.read_bytes()[:1000])
    next((tmp_path / "history").glob("*.journal")).write_bytes(b"\xff" * 500)
    store = open_store(tmp_path)
    assert HistoryQueries(store).count_connections(ConnectionFilter(dest_port=22)) == second.row_count
    assert store.failure_count == 2
    assert len(read_records(tmp_path)) == second.row_count


def test_a_full_disk_is_counted_and_the_history_recovers(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder = Recorder(open_store(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "write_segment", raise_disk_full)
        patch.setattr(store_module, "Journal", raise_disk_full)
        store_events(recorder.store, build_events(30_000))
    recorder.store.save_changes(NOW + 60)
    status = recorder.get_status()
    assert 0 < status.shed["storage"] == 30_000 - status.connections
    assert len(read_records(tmp_path)) == status.connections


def test_a_deleted_directory_is_created_again(tmp_path):
    store = open_store(tmp_path)
    store_events(store, build_events(30_000))
    shutil.rmtree(tmp_path / "history")
    store_events(store, build_events(1, "10.0.0.3"), now=NOW + 60)
    assert HistoryQueries(store).count_connections(EVERYTHING) == len(read_records(tmp_path)) > 0


def test_a_newer_version_is_refused(tmp_path):
    store_events(open_store(tmp_path), build_events(1))
    (tmp_path / "history" / "version").write_text("2\n")
    with pytest.raises(CisaError, match="has version 2"):
        open_store(tmp_path)


def test_connections_expire_by_the_time_at_which_they_were_stored(tmp_path):
    store = open_store(tmp_path, retention_days=2)
    store_events(store, build_events(5))
    store.save_changes(NOW + 86400)
    assert (len(store.segments), store.row_count) == (1, 5)
    store.save_changes(NOW + 3.1 * 86400)
    assert len(read_records(tmp_path)) == 0


def test_the_size_limit_deletes_the_oldest(tmp_path):
    store = open_store(tmp_path)
    store.max_bytes = 3 << 20
    events = generate_office_events(np.random.default_rng(0), 200_000, 0, 1)
    store_events(store, events)
    assert sum(path.stat().st_size for path in store.directory.iterdir()) <= store.max_bytes + 100
    times = read_records(tmp_path)["time"]
    assert 0 < len(times) < len(events)
    assert times.tolist() == events["time"][-len(times) :].tolist()


@pytest.mark.parametrize("random_fields", [["src_lo"], ["dst_lo"], ["src_lo", "dst_lo"]])
def test_a_flood_does_not_push_out_other_connections(tmp_path, random_fields):
    rng = np.random.default_rng(0)
    store = open_store(tmp_path)
    store_events(store, generate_office_events(rng, 30_000, -40_000, 1))
    for second in range(40):
        flood = build_events(20_000, "32.0.0.0", "64.0.0.0", start=second, gap=5e-5, outcome=Outcome.DROPPED)
        for name in random_fields:
            flood[name] += rng.integers(0, 1 << 24, len(flood))
        flood["ident"] = rng.integers(0, 1 << 16, len(flood))
        store_events(store, flood)
        store_events(store, build_events(10, dst="64.0.0.0", start=second, gap=0.1))
    records = read_records(tmp_path)
    assert np.count_nonzero(records["outcome"] != Outcome.DROPPED) == 30_000 + 400
    assert 0 < np.count_nonzero(records["outcome"] == Outcome.DROPPED) < 800_000


def test_under_overload_the_writer_pauses_and_the_queue_sheds(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_QUEUED_EVENTS", 100)
    recorder = Recorder(HistoryStore(tmp_path / "history", History()))
    stopping = Event()

    def enqueue_under_overload():
        recorder.enqueue_events(build_events(60, start=recorder.get_status().queued), OUTCOME_EVENTS)
        assert recorder.store.row_count == 0
        if recorder.get_status().shed["overload"]:
            stopping.set()
        return True

    recorder.run(enqueue_under_overload, Event(), stopping)
    status = recorder.get_status()
    assert (status.connections, status.shed["overload"], status.queued) == (120, 60, 0)


def test_queries_agree_with_a_plain_filter(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "ROW_GROUP_ROWS", 1024)
    monkeypatch.setattr(queries_module, "MAX_SUMMARY_ROWS", 3000)
    rng = np.random.default_rng(1)
    events = generate_office_events(rng, 100_000, 0, 1)
    events["time"] = START_TIME + (np.arange(len(events)) + rng.integers(0, 9000, len(events))) // 7 * SECOND
    events["src_hi"][::5], events["src_lo"][::5] = -0x0200 << 48, rng.integers(-3, 3, 20_000)
    store = open_store(tmp_path)
    store_events(store, events)
    queries = HistoryQueries(store)
    members = [f"10.1.0.{index}" for index in range(0, 60, 3)]
    for texts in (
        ["10.1.0.7"],
        ["10.1.4.0/22"],
        ["0.0.0.0/0"],
        ["::/0"],
        ["fe00::/64"],
        ["fe00::ffff:ffff:ffff:fffe/127"],
        [*members, "fe00::1", "fe01::2", "2001:db8::/64"],
        [*members, "fe00::/64"],
    ):
        criteria = ConnectionFilter(sources=parse_networks(*texts), until=START_TIME + 15_000 * SECOND)
        is_match = is_in_networks(criteria.sources, events["src_hi"], events["src_lo"])
        matches = events[is_match & (events["time"] <= criteria.until)]
        expected = sorted(matches[["time", "src_lo", "dst_lo"]].tolist(), reverse=True)
        assert queries.count_connections(criteria) == len(expected) > 0, texts
        assert sum(map(len, queries.iter_frames(criteria))) == len(expected)
        for offset in (0, 10, 2000):
            page = queries.find_connections(criteria, offset, 10)
            assert page.select("time", "src_lo", "dst_lo").rows() == expected[offset : offset + 10]
        frame, cutoff = queries.select_newest(criteria)
        assert (cutoff is None) == (len(expected) <= 3000)
        assert len(frame) == np.count_nonzero(matches["time"] > (cutoff or 0))


def test_the_daemon_starts_without_importing_polars():
    script = "import sys, cisa.daemon.service; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT).returncode == 0
