"""A property test: the same connections give the same results in every text format."""

import random

import pytest

from cisa.addresses import format_address
from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import iter_events
from cisa.records import NO_EVIDENCE, SECOND, Outcome
from tests.inputs.text_lines import parse_log
from tests.inputs.vendors import FORMATTERS, Attempt, format_log
from tests.support import get_flagged_sources

PORT_SCANNER = "203.0.113.9"
IP_SCANNER = "2001:db8:66::9"
FAILURES = {Outcome.DROPPED, Outcome.UNANSWERED}

# These log the verdict on a connection's first packet, and not whether a reply came.
FORMATS_WITHOUT_REPLIES = {
    *("netfilter", "journal", "docker", "filterlog", "mikrotik", "windows", "ios", "meraki", "watchguard"),
    *("checkpoint", "checkpoint_cef", "cef", "csv", "gcp_firewall"),
}
# A sample of the packets does not show that an attempt failed.
FORMATS_WITHOUT_FAILURES = {"gcp_vpc"}


def generate_random_attempts(seed):
    """Return a port scan, an IPv6 address scan and the traffic of five clients, in random order."""
    rng = random.Random(seed)
    endpoints = [
        (PORT_SCANNER, "192.0.2.10", port, False, rng.choice(["tcp", "tcp", "udp"]))
        for port in rng.sample(range(1, 30000), 25)
    ]
    endpoints += [
        (IP_SCANNER, f"2001:db8:1::{host:x}", 445, False, "tcp") for host in rng.sample(range(1, 250), 25)
    ]
    for client in range(1, 6):
        for _ in range(8):
            port, protocol = rng.choice([(443, "tcp"), (22, "tcp"), (53, "udp")])
            ipv4_pair = (f"10.1.0.{client}", f"198.18.{rng.randrange(256)}.80")
            ipv6_pair = (f"2001:db8:2::{client}", f"2001:db8:{rng.randrange(3, 999)}::80")
            endpoints.append((*rng.choice([ipv4_pair, ipv6_pair]), port, True, protocol))
    rng.shuffle(endpoints)
    src_ports = rng.sample(range(40000, 65536), len(endpoints))
    return [
        Attempt(index, src, src_ports[index], dst, dst_port, answered, protocol)
        for index, (src, dst, dst_port, answered, protocol) in enumerate(endpoints)
    ]


def get_expected_outcomes(format_name, attempt):
    if not attempt.answered:
        return {Outcome.UNKNOWN} if format_name in FORMATS_WITHOUT_FAILURES else FAILURES
    # The ASA logs one byte count for both directions of UDP.
    omits_reply = format_name in FORMATS_WITHOUT_REPLIES or (format_name, attempt.protocol) == ("asa", "udp")
    return {Outcome.PERMITTED if omits_reply else Outcome.ACCEPTED}


def track_connections(records):
    """Map (time, source, source port, destination, destination port, protocol) to the final outcome."""
    outcomes = {}
    for events, _ in iter_events([records], Config(), InputStats()):
        for event in events.outcome_events:
            assert not event["marks"] & NO_EVIDENCE
            src = format_address(event["src_hi"], event["src_lo"])
            dst = format_address(event["dst_hi"], event["dst_lo"])
            key = (event["time"] // SECOND, src, event["src_port"], dst, event["dst_port"], event["proto"])
            outcomes[key] = Outcome(event["outcome"])
    return outcomes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format_name", FORMATTERS)
def test_every_format_gives_the_same_connections_and_verdicts(format_name, seed):
    attempts = generate_random_attempts(seed)
    text = format_log(format_name, attempts)
    records, stats = parse_log(text)
    assert not stats.rejected

    outcomes = track_connections(records)
    for attempt in attempts:
        endpoints = (attempt.src, attempt.src_port, attempt.dst, attempt.dst_port)
        outcome = outcomes.pop((attempt.unix_time, *endpoints, attempt.protocol_number), None)
        assert outcome in get_expected_outcomes(format_name, attempt), attempt
    assert outcomes == {}

    expected = {PORT_SCANNER: "port_scan", IP_SCANNER: "ip_scan"}
    if format_name in FORMATS_WITHOUT_FAILURES:
        assert get_flagged_sources(text).items() <= expected.items()
    else:
        assert get_flagged_sources(text) == expected
