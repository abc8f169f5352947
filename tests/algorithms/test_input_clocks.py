"""Algorithms that keep time give the same results when another timeline's clock differs."""

import numpy as np
import pytest

from cisa.algorithms.contract import Context
from cisa.algorithms.curiosity.live import CuriosityOptions, Curious
from cisa.algorithms.flood.algorithm import Flood, FloodOptions
from cisa.config import PRIVATE_NETWORKS, parse_networks
from cisa.records import DAY, HOUR, SECOND
from cisa.synthetic.traffic import build_sessions, hosts, packets
from tests.algorithms.campaign_traffic import (
    build_connections,
    create_detector,
    generate_adjacent_sources,
    generate_campaign,
)

SKEWS = [6 * HOUR, -2 * DAY]


def create_context():
    return Context(parse_networks(PRIVATE_NETWORKS), DAY, 16, 1 << 20)


def copy_to_other_timeline(records, skew):
    copies = records.copy()
    copies["input"] = 1
    copies["time"] += skew
    return copies


@pytest.mark.parametrize("skew", SKEWS)
def test_flood_is_counted_while_another_timeline_sees_its_target(skew):
    offsets = np.arange(8000)
    connections = build_connections(
        packets(offsets / 2000, hosts("100.64.0.0", offsets), "10.3.0.80", 40000, 80)
    )
    flood = Flood(FloodOptions(), create_context())
    findings = []
    for batch in np.array_split(connections, 80):
        findings += flood.observe(batch)
        findings += flood.observe(copy_to_other_timeline(batch[:1], skew))
    assert {(finding.subject, finding.first_seen) for finding in findings} == {
        ("10.3.0.80", connections["time"].min())
    }


@pytest.mark.parametrize("skew", SKEWS)
def test_campaign_search_is_not_delayed_by_the_ticks_of_another_timeline(skew):
    rng = np.random.default_rng(0)
    connections = build_connections(generate_campaign(rng, generate_adjacent_sources(rng, 6), 2)[0])
    now = int(connections["time"].max())
    detector = create_detector()
    findings = []
    for seconds, batch in enumerate(np.array_split(connections, 4)):
        findings += detector.observe(batch)
        findings += detector.review(now + seconds * SECOND, False)
        findings += detector.review(now + seconds * SECOND + skew, False)
    assert len(findings[-1].members) == 6


@pytest.mark.parametrize("skew", SKEWS)
def test_curiosity_counts_the_elapsed_time_of_two_timelines_once(skew):
    offsets = np.arange(101)
    connections = build_connections(
        build_sessions(packets(offsets, "10.1.0.1", "10.2.0.1", 40000 + offsets, 443))
    )
    curiosity = Curious(CuriosityOptions(), create_context())
    for batch in np.array_split(connections, 20):
        list(curiosity.observe(batch))
        list(curiosity.observe(copy_to_other_timeline(batch, skew)))
    assert curiosity._counters["clock"] / SECOND == pytest.approx(100, abs=10)
