"""One sender's clock and parser state do not affect the results of another."""

import random
import socket
import struct
import time
from contextlib import closing

import numpy as np
import pytest

from cisa.addresses import format_address
from cisa.inputs.feeds import syslog_sessions
from cisa.inputs.feeds.syslog import SyslogFeed
from cisa.inputs.feeds.syslog_sessions import SyslogSessions
from cisa.inputs.formats import Formats
from cisa.inputs.reader import InputStats
from cisa.inputs.sender_clocks import MAX_TIMELINES, NO_WALL_TIME, SenderClocks
from cisa.inputs.senders import MAX_SENDERS
from cisa.inputs.timelines import TOO_MANY_CLOCKS_WARNING, InputTimelines, get_timeline_ids
from cisa.records import SECOND, Outcome, concatenate_rows
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.inputs.netflow_exports import EXPORT_TIME_SECONDS, decode_exports
from tests.support import build_records, format_log_line, get_verdicts

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
YEAR_SECONDS = 365 * DAY_SECONDS
PACKET_FIELDS = "[UFW BLOCK] IN=eth0 OUT= SRC=192.0.2.1 DST=192.0.2.2 PROTO=TCP SPT=1 DPT=2 SYN"


def format_host_line(host, seconds, src="203.0.113.9", port=443, prefix="[UFW ALLOW]"):
    return format_log_line(seconds, src, "192.0.2.10", port, prefix=prefix).replace(" gate ", f" {host} ")


def create_timelines(stats=None):
    return InputTimelines(get_timeline_ids(0, 1), 4096, 3, stats or InputStats(), needs_end_events=False)


def assign_timelines(clocks, lines, now_seconds=0, wall_time=NO_WALL_TIME):
    """Return the timeline of each (host, seconds) pair in `lines`."""
    records = build_records(*(format_host_line(*line) for line in lines))
    timelines = clocks.assign_timelines(records, now_seconds * SECOND, wall_time)
    return [0] * len(lines) if timelines is None else timelines.tolist()


def create_reader():
    return Formats(timezone="UTC").create_text_reader(time.time())


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param([("a", 0), ("b", 20), ("a", 1), ("b", 21)], [0, 0, 0, 0], id="small difference"),
        pytest.param([("a", 0), ("b", 120), ("a", 1), ("b", 121)], [0, 1, 0, 1], id="ahead"),
        pytest.param([("a", 0), ("b", -120), ("a", 1), ("b", -119)], [0, 1, 0, 1], id="behind"),
        pytest.param(
            [("a", 0), ("b", 0), ("a", 90_000), ("b", 99_000), ("a", 99_001)], [0] * 5, id="sparse log"
        ),
        pytest.param(
            [("a", 0), ("b", 0), ("b", 900), ("b", 901), ("a", 2)], [0, 0, 1, 1, 0], id="step ahead"
        ),
        pytest.param([("a", 0), ("b", 0), ("b", -9000), ("b", -8999)], [0, 0, 1, 1], id="step back"),
        pytest.param([("a", 0), ("b", 0), ("b", 9000), ("b", 1), ("a", 2)], [0] * 5, id="outlier"),
        pytest.param([("a", 0), ("b", 0), ("b", -600), ("b", -500)], [0] * 4, id="late records"),
        pytest.param([("a", 0), ("b", -9000), ("a", 1), ("b", 2)], [0, 1, 0, 0], id="corrected clock"),
        pytest.param([("a", 0), ("a", 900_000), ("a", -900_000)], [0, 0, 0], id="one sender"),
    ],
)
def test_senders_share_a_timeline_while_their_clocks_agree(lines, expected):
    assert assign_timelines(SenderClocks(), lines) == expected


def test_live_sender_cannot_move_a_shared_timeline_past_the_wall_clock():
    clocks = SenderClocks()
    for seconds, line, expected in [
        (0, ("a", 0), 0),
        (0, ("b", 0), 0),
        (9000, ("a", 9000), 0),
        (9001, ("b", 9600), 1),
    ]:
        wall_time = (BASE_TIME_SECONDS + seconds) * SECOND
        assert assign_timelines(clocks, [line], seconds, wall_time) == [expected]


@pytest.mark.parametrize("seed", range(10))
def test_hosts_with_equal_offsets_and_no_others_share_a_timeline(seed):
    rng = random.Random(seed)
    offsets = [rng.choice([0, 0, 600, -2 * DAY_SECONDS, YEAR_SECONDS]) for _ in range(12)]
    hosts = [host for _ in range(20) for host in rng.sample(range(12), 12)]
    lines = [(f"host{host}", index // 2 + offsets[host]) for index, host in enumerate(hosts)]
    timelines = assign_timelines(SenderClocks(), lines)
    pairs = {(offsets[host], timeline) for host, timeline in zip(hosts, timelines, strict=True)}
    assert len(pairs) == len(set(offsets)) == len(set(timelines))


def test_senders_and_timelines_are_bounded():
    stats = InputStats()
    timelines = create_timelines(stats)
    lines = [format_host_line(f"host{index}", -1000 * index) for index in range(2 * MAX_SENDERS)]
    results = timelines.track_records(build_records(*lines))
    assert len(results) == MAX_TIMELINES
    assert MAX_SENDERS // 2 < len(timelines.sender_clocks.get_senders()) <= MAX_SENDERS
    assert stats.warnings == [TOO_MANY_CLOCKS_WARNING]


@pytest.mark.parametrize("skew", [YEAR_SECONDS, 12 * HOUR_SECONDS, -YEAR_SECONDS])
@pytest.mark.parametrize("is_skewed_host_first", [False, True])
def test_analysis_of_one_host_is_independent_of_the_clock_of_another(skew, is_skewed_host_first):
    def analyze_log(other_skew):
        lines = [format_host_line("other", other_skew)] * is_skewed_host_first
        for index in range(16):
            seconds = HOUR_SECONDS * index
            lines.append(format_host_line("gate", seconds, "198.51.100.66", 100 + index, "[UFW BLOCK]"))
            lines += [format_host_line("other", seconds + other_skew + step) for step in range(8)]
        return get_verdicts(*lines, batches=16)["198.51.100.66"]

    expected = analyze_log(0)
    actual = analyze_log(skew)
    assert actual["class"] == expected["class"] == "port_scan"
    assert actual["features"] == expected["features"]
    assert (actual["first_seen"], actual["last_seen"]) == (expected["first_seen"], expected["last_seen"])


def build_v5_export(seconds, endpoints):
    """Build a datagram with a UDP flow per (source, destination, source port, destination port)."""
    header = struct.pack("!HHIII8x", 5, len(endpoints), 100_000, EXPORT_TIME_SECONDS + seconds, 0)
    return header + b"".join(
        struct.pack(
            "!4s4s8xIIIIHH2xB9x", *map(socket.inet_aton, hosts), 1, 80, 99_000, 99_100, src_port, dst_port, 17
        )
        for *hosts, src_port, dst_port in endpoints
    )


@pytest.mark.parametrize(
    ("skew", "reply_exporter"), [(600, "192.0.2.1"), (-600, "192.0.2.1"), (600, "192.0.2.3")]
)
def test_skewed_exporter_does_not_break_the_pairing_of_others(skew, reply_exporter):
    requests = [("10.1.0.9", f"10.2.0.{host}", 40000, 161) for host in range(1, 21)]
    replies = [(dst, src, dst_port, src_port) for src, dst, src_port, dst_port in requests]
    others = [(f"10.5.0.{host}", "10.6.0.1", 30000, 53) for host in range(1, 21)]
    exports = [
        (build_v5_export(0, requests), "192.0.2.1"),
        (build_v5_export(skew, others), "192.0.2.2"),
        (build_v5_export(1, replies), reply_exporter),
    ]
    timelines = create_timelines()
    connections = []
    for seconds, (payload, exporter) in enumerate(exports):
        records, stats = decode_exports([payload], [exporter])
        assert list(stats.sender_names.values()) == [exporter]
        results = timelines.track_records(records, seconds * SECOND, (EXPORT_TIME_SECONDS + seconds) * SECOND)
        connections += [events.outcome_events for _, events in results]
    assert concatenate_rows(connections)["outcome"].tolist() == [Outcome.ACCEPTED] * len(requests)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("<4>Jan  7 01:02:03 fw-1.example.com kernel:", ["fw-1.example.com"]),
        ("<4>1 2024-01-07T01:02:03.5+01:00 2001:db8::1 kernel - - -", ["2001:db8::1"]),
        ("Jan 07 01:02:03 2024 fw kernel:", ["fw"]),
        ("Jan  7 01:02:03 kernel:", [""]),
        ("[12345.678901]", [""]),
    ],
)
def test_host_name_is_read_from_the_syslog_header(header, expected):
    reader = create_reader()
    reader.parse_records(memoryview(f"{header} {PACKET_FIELDS}\n".encode()), True)
    assert list(reader.stats.sender_names.values()) == expected


@pytest.mark.parametrize(("first_host", "age"), [("other", 0), ("other", 5 * DAY_SECONDS), ("gate", 0)])
def test_wrong_first_date_does_not_set_the_year_of_later_lines(first_host, age):
    now = int(time.time())
    text = "".join(
        f"{time.strftime('%b %d %H:%M:%S', time.gmtime(seconds))} {host} kernel: {PACKET_FIELDS}\n"
        for host, seconds in [(first_host, now + 30 * DAY_SECONDS), ("gate", now - age)]
    )
    records, _ = create_reader().parse_records(memoryview(text.encode()), True)
    assert records["time"][1] == (now - age) * SECOND


def get_sources(records):
    return [format_address(int(record["src_hi"]), int(record["src_lo"])) for record in records]


@pytest.mark.parametrize("socket_type", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_each_syslog_session_has_its_own_table_header(socket_type):
    row = "1700000000,192.0.2.1,192.0.2.2,443,deny\n"
    with (
        closing(SyslogFeed("127.0.0.1:0", (), create_reader)) as feed,
        socket.socket(type=socket_type) as first,
        socket.socket(type=socket_type) as second,
    ):
        first.connect(("127.0.0.1", feed.port))
        second.connect(("127.0.0.1", feed.port))
        sources = []
        for sender, text in [
            (first, "time,src_ip,dst_ip,dst_port,action\n" + row),
            (second, "time,dst_ip,src_ip,dst_port,action\n" + row),
            (first, row),
        ]:
            sender.send(text.encode())
            while not len(records := feed.poll_batch(30)):
                pass
            sources += get_sources(records)
    assert sources == ["192.0.2.1", "192.0.2.2", "192.0.2.1"]


def test_table_header_survives_a_reconnect_and_a_full_session_table(monkeypatch):
    monkeypatch.setattr(syslog_sessions, "MAX_SESSIONS", 4)
    stats = InputStats()
    sessions = SyslogSessions(create_reader, stats)
    sessions.parse_messages({("192.0.2.200", 1): [b"time,dst_ip,src_ip,dst_port,action"]})
    line = format_host_line("gate", 0).encode()
    assert len(sessions.parse_messages({(f"192.0.2.{host}", 1): [line] for host in range(10)})) == 10
    assert syslog_sessions.TOO_MANY_SESSIONS_WARNING in stats.warnings
    records = sessions.parse_messages({("192.0.2.200", 2): [b"1700000000,192.0.2.1,192.0.2.2,443,deny"]})
    assert get_sources(records) == ["192.0.2.2"]


def test_tags_do_not_reach_the_connections():
    ((_, events),) = create_timelines().track_records(
        build_records(format_host_line("gate", 0, prefix="[UFW BLOCK]"))
    )
    assert np.array_equal(events.outcome_events[["input", "opening"]].tolist(), [(0, 0)])
