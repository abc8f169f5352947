"""The connection-level detectors, each on attacks and on the benign traffic that resembles them."""

import ipaddress

import numpy as np
import pytest

from cisa.algorithms.contract import DAY, ICMP, UDP, Context, Outcome
from cisa.algorithms.memory_pool import MemoryPool
from cisa.algorithms.registry import DETECTORS, load_factories
from cisa.bus import wire
from cisa.errors import CisaError
from cisa.synthetic.connections import build_connections, sample_periodic_times
from cisa.synthetic.traffic import hosts, merge_by_time

HOST = "10.1.0.7"
SERVER = "10.2.0.5"
OUTSIDER = "203.0.113.9"
HOUR_SECONDS = 3600
DAY_SECONDS = 86_400
MEGABYTE = 1_000_000
FAILED_SSH = {"src_bytes": 2100, "dst_bytes": 2700, "duration": 4}
KEY_SSH = {"src_bytes": 3600, "dst_bytes": 4100, "duration": 0.4}
UNANSWERED = {"outcome": Outcome.UNANSWERED, "src_bytes": 60, "dst_bytes": 0}


def create_detector(name, pool_bytes=8 << 20, **options):
    context = Context([ipaddress.ip_network("10.0.0.0/8")], DAY, 0, 0, memory_pool=MemoryPool(pool_bytes))
    return load_factories({name: options})[name](context)


def observe_traffic(detector, records, batch_count=1):
    return [finding for batch in np.array_split(records, batch_count) for finding in detector.observe(batch)]


def build_series(src, dst, port, count, period, jitter=0.0, start=0, **fields):
    rng = np.random.default_rng([port, count, int(start)])
    times = sample_periodic_times(rng, start, count, period, jitter)
    return build_connections(rng, times, src, dst, port, **fields)


def build_random_series(src, dst, port, count, mean_interval, **fields):
    rng = np.random.default_rng(count)
    return build_connections(rng, np.cumsum(rng.exponential(mean_interval, count)), src, dst, port, **fields)


def build_upload(port, megabytes, start, received_fraction=0.02, dst=OUTSIDER, src=HOST, **fields):
    sizes = {
        "src_bytes": megabytes * MEGABYTE // 4,
        "dst_bytes": megabytes * MEGABYTE * received_fraction // 4,
    }
    return build_series(src, dst, port, 4, 30, start=start, **sizes | fields)


def build_browsing(days):
    return build_random_series(HOST, hosts("198.18.0.1", np.arange(300 * days) % 50), 443, 300 * days, 288)


def build_queries(count, period, query_bytes, reply_bytes, dst=SERVER, per_socket=1):
    sizes = {"src_bytes": query_bytes * per_socket, "dst_bytes": reply_bytes * per_socket}
    counts = {"src_packets": per_socket, "dst_packets": per_socket}
    return build_series(HOST, dst, 53, count, period, 0.5, proto=UDP, **sizes | counts)


def build_echoes(request_bytes, reply_bytes):
    sizes = {"src_bytes": request_bytes, "dst_bytes": reply_bytes, "src_packets": 60, "dst_packets": 60}
    return build_series(HOST, OUTSIDER, 0, 10, 60, proto=ICMP, src_port=8, **sizes)


def build_administration(src, first_target, count, start, port=445, **fields):
    return build_series(src, hosts(first_target, np.arange(count)), port, count, 60, 0.5, start, **fields)


def pick_servers(count, server_count):
    return hosts(OUTSIDER, np.random.default_rng(0).integers(0, server_count, count))


def sample_sizes(count):
    return np.random.default_rng(0).lognormal(9.5, 1.5, count) + 4000


# Each case has the detector, the traffic, and the expected severity or None.
CASES = {
    "fast guessing": ("brute_force", [build_series(OUTSIDER, SERVER, 22, 60, 5, 0.1, **FAILED_SSH)], "low"),
    "slow guessing": (
        "brute_force",
        [build_random_series(OUTSIDER, SERVER, 22, 30, 2400, **FAILED_SSH)],
        "low",
    ),
    "spraying": ("brute_force", [build_administration(OUTSIDER, SERVER, 30, 0, 3389)], "low"),
    "inside guessing": ("brute_force", [build_series(HOST, SERVER, 22, 30, 5, **FAILED_SSH)], "medium"),
    "database guessing": ("brute_force", [build_series(HOST, SERVER, 3306, 200, 0.1)], "medium"),
    "guessing in a log of permits": (
        "brute_force",
        [build_series(OUTSIDER, SERVER, 22, 80, 6, outcome=Outcome.PERMITTED, marks=0)],
        "low",
    ),
    "successful guessing": (
        "brute_force",
        [
            build_series(OUTSIDER, SERVER, 22, 60, 5, **FAILED_SSH),
            build_series(OUTSIDER, SERVER, 22, 1, 5, start=400, dst_bytes=90_000, duration=100),
        ],
        "high",
    ),
    "banner check": ("brute_force", [build_series(OUTSIDER, SERVER, 22, 500, 10, src_bytes=350)], None),
    "monitor's login": ("brute_force", [build_series(OUTSIDER, SERVER, 22, 280, 300, **FAILED_SSH)], None),
    "parallel shell": ("brute_force", [build_administration(HOST, SERVER, 200, 0, 22, **KEY_SSH)], None),
    "backup": ("brute_force", [build_series(HOST, SERVER, 22, 90, 10, src_bytes=MEGABYTE, duration=8)], None),
    "git": (
        "brute_force",
        [build_random_series(OUTSIDER, SERVER, 22, 200, 60, dst_bytes=sample_sizes(200))],
        None,
    ),
    "git fetch": (
        "brute_force",
        [build_random_series(HOST, OUTSIDER, 22, 100, 600, **KEY_SSH | {"duration": 2})],
        None,
    ),
    "mail client": ("brute_force", [build_series(OUTSIDER, SERVER, 993, 1000, 60, 0.2, duration=2)], None),
    "database health check": ("brute_force", [build_series(HOST, SERVER, 3306, 2000, 2)], None),
    "dead server": ("beacon", [build_series(HOST, OUTSIDER, 1177, 60, 20, **UNANSWERED)], "high"),
    "unusual port": ("beacon", [build_series(HOST, OUTSIDER, 4444, 60, 600)], "medium"),
    "50% jitter": ("beacon", [build_series(HOST, OUTSIDER, 443, 150, 60, 0.5)], "medium"),
    "short period": ("beacon", [build_series(HOST, OUTSIDER, 443, 150, 3)], "medium"),
    "all day": ("beacon", [build_series(HOST, OUTSIDER, 443, 1000, 60)], "medium"),
    "rotating set": ("beacon", [build_series(HOST, pick_servers(60, 12), 449, 60, 200)], "medium"),
    "check-in": ("beacon", [build_series(HOST, OUTSIDER, 443, 2000, 300)], None),
    "round-robin check-in": ("beacon", [build_series(HOST, pick_servers(4000, 2), 443, 4000, 300)], None),
    "open browser tab": ("beacon", [build_series(HOST, OUTSIDER, 443, 1000, 30)], None),
    "time service": ("beacon", [build_series(HOST, OUTSIDER, 123, 1000, 64, proto=UDP, **UNANSWERED)], None),
    "keep-alive": ("beacon", [build_series(HOST, OUTSIDER, 10001, 500, 90, proto=UDP, src_port=5000)], None),
    "random use": ("beacon", [build_random_series(HOST, OUTSIDER, 9000, 5000, 60)], None),
    "common agent": (
        "beacon",
        [build_series(f"10.1.1.{n}", OUTSIDER, 7000, 200, 60, 0.3, n) for n in range(8)],
        None,
    ),
    "file sharing": (
        "beacon",
        [build_series(HOST, f"198.18.0.{n}", 20000 + n, 90, 60, **UNANSWERED) for n in range(60)],
        None,
    ),
    "long queries": ("tunnel", [build_queries(200, 2, 220, 280)], "high"),
    "one socket": ("tunnel", [build_queries(2, 60, 70, 450, OUTSIDER, per_socket=200)], "high"),
    "large replies": ("tunnel", [build_queries(500, 1, 80, 500)], "high"),
    "varying echoes": ("tunnel", [build_echoes(12_345, 23_456)], "high"),
    "bulk look-ups": ("tunnel", [build_queries(9000, 0.1, 70, 150)], None),
    "forwarder with one socket": ("tunnel", [build_queries(20, 60, 80, 160, per_socket=200)], None),
    "reputation look-ups": (
        "tunnel",
        [build_queries(150, 20, 200, 220), build_queries(1500, 2, 70, 130)],
        None,
    ),
    "recursive resolver": ("tunnel", [build_queries(9000, 0.2, 80, 900, pick_servers(9000, 20))], None),
    "large ping": ("tunnel", [build_echoes(60 * 1500, 60 * 1500)], None),
    "upload to an unusual port": (
        "exfiltration",
        [build_browsing(1), build_upload(1337, 40, 3000)],
        "medium",
    ),
    "upload to a new server": (
        "exfiltration",
        [
            build_browsing(3),
            build_upload(443, 1, 0, dst="198.18.0.1"),
            build_upload(443, 500, 2 * DAY_SECONDS),
        ],
        "medium",
    ),
    "speed test": (
        "exfiltration",
        [build_browsing(1), build_upload(8080, 4, 9000, 20), build_upload(8080, 140, 9200)],
        None,
    ),
    "call": ("exfiltration", [build_browsing(1), build_upload(3478, 500, 9000, proto=UDP)], None),
    "camera": ("exfiltration", [build_upload(443, 50, hour * HOUR_SECONDS) for hour in range(72)], None),
    "company cloud storage": (
        "exfiltration",
        [
            build_browsing(1),
            *(build_upload(443, 1, 100, src=f"10.1.1.{n}") for n in range(9)),
            build_upload(443, 900, 9000),
        ],
        None,
    ),
    "new sessions": (
        "lateral_movement",
        [build_browsing(2), build_administration(HOST, SERVER, 6, 1.5 * DAY_SECONDS)],
        "high",
    ),
    "daily administration": (
        "lateral_movement",
        [build_administration(HOST, SERVER, 40, day * DAY_SECONDS) for day in range(4)],
        None,
    ),
    "unanswered sweep": (
        "lateral_movement",
        [build_browsing(2), build_administration(HOST, SERVER, 60, 1.5 * DAY_SECONDS, **UNANSWERED)],
        None,
    ),
    "new laptop": (
        "lateral_movement",
        [
            *(build_administration(f"10.1.1.{n}", SERVER, 8, n) for n in range(20)),
            build_administration(HOST, SERVER, 8, 2 * DAY_SECONDS),
        ],
        None,
    ),
}
ATTACKS = [name for name, case in CASES.items() if case[2]]


@pytest.mark.parametrize("mean_interval", [0.2, 0.5, 1, 2, 4])
def test_dense_random_traffic_is_not_a_beacon(mean_interval):
    traffic = build_random_series(HOST, OUTSIDER, 9000, 50_000, mean_interval)
    assert not observe_traffic(create_detector("beacon"), traffic)


def test_timer_that_is_often_delayed_is_not_jitter():
    rng = np.random.default_rng(0)
    intervals = 900 + (rng.random(2000) < 0.45) * rng.uniform(0, 700, 2000)
    traffic = build_connections(rng, intervals.cumsum(), HOST, OUTSIDER, 443)
    assert not observe_traffic(create_detector("beacon"), traffic)


def get_severity(findings):
    """Return the highest severity. A finding without one is on an inside host, so it is high."""
    severities = [finding.severity or "high" for finding in findings]
    return max(severities, key=["low", "medium", "high"].index, default=None)


@pytest.mark.parametrize("batch_count", [1, 40])
@pytest.mark.parametrize("case", CASES)
def test_attack_is_reported_and_its_lookalike_is_not(case, batch_count):
    name, parts, expected_severity = CASES[case]
    findings = observe_traffic(create_detector(name), merge_by_time(*parts), batch_count)
    assert get_severity(findings) == expected_severity
    assert len({finding.subject for finding in findings}) <= 1


def test_beacon_reason_names_the_period_and_the_destination():
    findings = observe_traffic(create_detector("beacon"), CASES["unusual port"][1][0])
    assert findings[0].reason.startswith(f"Called {OUTSIDER}:4444/tcp every 600 seconds, at least ")


@pytest.mark.parametrize("case", ATTACKS)
def test_evidence_survives_restarts(case):
    name, parts, expected_severity = CASES[case]
    detector = create_detector(name)
    findings = []
    for batch in np.array_split(merge_by_time(*parts), 8):
        findings += detector.observe(batch)
        state = wire.decode_state(wire.encode_state(detector.save()))
        detector = create_detector(name)
        detector.load(state)
    assert get_severity(findings) == expected_severity


@pytest.mark.parametrize("case", ["fast guessing", "dead server", "long queries"])
def test_attack_is_found_within_the_memory_limit_during_a_flood_of_new_keys(case):
    name, (attack,), _ = CASES[case]
    flood = np.repeat(attack, 60_000 // len(attack))
    flood["src_lo"] += 1000 + np.arange(len(flood))
    flood["dst_lo"] += 1000 + np.arange(len(flood))
    pool_bytes = 4 << 20
    detector = create_detector(name, pool_bytes)
    findings = observe_traffic(detector, merge_by_time(attack, flood), 120)
    assert len({finding.subject for finding in findings}) == 1
    assert sum(table["evicted"] for table in detector.monitor()["tables"]) > 30_000
    assert detector.context.memory_pool.granted_bytes <= 1.1 * pool_bytes


def test_detectors_are_not_sampled_by_key_under_load():
    assert not any(create_detector(name).optional for name in DETECTORS)


@pytest.mark.parametrize("case", ["dead server", "50% jitter", "rotating set"])
def test_beacon_is_found_when_a_tenth_of_its_calls_are_lost(case):
    series = CASES[case][1][0]
    span = np.ptp(series["time"]) + np.diff(series["time"]).max()
    calls = np.tile(series, 6)
    calls["time"] += np.arange(6).repeat(len(series)) * span
    is_retained = np.random.default_rng(0).random(len(calls)) > 0.1
    assert observe_traffic(create_detector("beacon"), calls[is_retained])


def create_watchlist(tmp_path, text):
    path = tmp_path / "listed.txt"
    path.write_text(text)
    return create_detector("watchlist", files=[str(path)])


def test_watchlist_reports_both_directions_and_ignores_home_networks(tmp_path):
    text = (
        "\ufeff# comment\n203.0.113.0/28 ; drop\r\n2001:db8:bad::/48,c2\n10.0.0.0/8\nexample.com\n1.2.3.400\n"
    )
    detector = create_watchlist(tmp_path, text)
    pairs = [
        (HOST, OUTSIDER),
        ("203.0.113.15", SERVER),
        ("2001:db8:1::1", "2001:db8:bad:ffff::"),
        ("10.1.0.8", "203.0.113.16"),
        ("10.1.0.8", SERVER),
        ("2001:db8:1::2", "2001:db8:bae::"),
    ]
    findings = observe_traffic(detector, merge_by_time(*(build_series(*pair, 443, 1, 1) for pair in pairs)))
    assert sorted(finding.subject for finding in findings) == [HOST, "2001:db8:1::1", "203.0.113.15"]
    assert detector.monitor() == {"files": [{"file": "listed.txt", "entries": 3, "invalid": 2}]}


def test_watchlist_agrees_with_ipaddress_on_random_overlapping_prefixes(tmp_path):
    rng = np.random.default_rng(0)
    first = int(ipaddress.ip_address("198.18.0.0"))
    entries = zip(rng.integers(0, 1 << 17, 150).tolist(), rng.integers(20, 33, 150).tolist(), strict=True)
    networks = [ipaddress.ip_network((first + offset, length), strict=False) for offset, length in entries]
    detector = create_watchlist(tmp_path, "\n".join(map(str, networks)))
    offsets = rng.choice(1 << 17, 600, replace=False)
    findings = observe_traffic(detector, build_series(hosts("198.18.0.0", offsets), SERVER, 80, 600, 1))
    addresses = (ipaddress.ip_address(first + offset) for offset in offsets.tolist())
    expected = {str(address) for address in addresses if any(address in network for network in networks)}
    assert {finding.subject for finding in findings} == expected


def test_watchlist_rejects_a_missing_file_and_one_without_addresses(tmp_path):
    assert not observe_traffic(create_watchlist(tmp_path, ""), build_series(HOST, OUTSIDER, 80, 1, 1))
    with pytest.raises(CisaError, match="no line starts with an address"):
        create_watchlist(tmp_path, "<html>")
    with pytest.raises(CisaError, match="No such file"):
        create_detector("watchlist", files=[str(tmp_path / "missing")])
