"""The `curiosity` algorithm, alone and in the whole pipeline."""

import numpy as np
import pytest

from cisa.algorithms.contract import Context
from cisa.algorithms.curiosity.live import CuriosityOptions, Curious
from cisa.config import PRIVATE_NETWORKS, Config, parse_networks
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import iter_events
from cisa.records import DAY, concatenate_rows
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import OPEN, build_probes, build_sessions, hosts, packets
from tests.support import build_records, get_verdicts, run_analysis

HOUR_SECONDS = 3600


def generate_baseline(hours=3):
    return scenarios.generate_browsing(np.random.default_rng(0), 2500 * hours, 30, hours * HOUR_SECONDS)


def generate_periodic_sessions(
    src="10.1.0.7", port=6667, start=2 * HOUR_SECONDS, count=20, dst="198.51.100.9", interval=10
):
    return build_sessions(
        packets(start + interval * np.arange(count), src, dst, 40000 + np.arange(count), port)
    )


def generate_smtp_syns(src, first_src_port, count):
    offsets = np.arange(count)
    return packets(2 * HOUR_SECONDS + offsets, src, "10.2.0.9", first_src_port + offsets, 25)


def build_config(**options):
    return Config(algorithms={"curiosity": {"incidents": True, **options}})


def get_novelty_verdicts(*traffic, **options):
    all_verdicts = get_verdicts(*traffic, config=build_config(**options))
    return {source: verdict for source, verdict in all_verdicts.items() if verdict["class"] == "novelty"}


def get_monitor(*traffic, **options):
    return run_analysis(*traffic, config=build_config(**options)).summaries["curiosity"]


def track_connections(*traffic):
    return concatenate_rows(
        [
            events.outcome_events
            for events, _ in iter_events([build_records(*traffic)], Config(), InputStats())
        ]
    )


def create_algorithm(**options):
    return Curious(
        CuriosityOptions(incidents=True, **options),
        Context(parse_networks(PRIVATE_NETWORKS), DAY, 16, 1 << 20),
    )


def test_new_service_is_reported_with_score_and_threshold():
    ((source, verdict),) = get_novelty_verdicts(generate_baseline(), generate_periodic_sessions()).items()
    assert source == "10.1.0.7"
    assert "incident" in verdict
    assert "service 6667/tcp (curiosity 1.00, threshold 0.9)" in verdict["reason"]


def test_novelty_opens_no_incident_by_default_and_is_listed_in_the_monitor():
    analysis = run_analysis(generate_baseline(), generate_periodic_sessions())
    assert "novelty" not in {incident.finding.label for incident in analysis.report.incidents.values()}
    assert [novelty["source"] for novelty in analysis.summaries["curiosity"]["novelties"]] == ["10.1.0.7"]


def test_novelty_raises_the_priority_of_its_source_by_default():
    algorithm = Curious(CuriosityOptions(), create_algorithm().context)
    (attention,) = algorithm.observe(track_connections(generate_baseline(), generate_periodic_sessions()))
    assert attention.records["src_lo"].tolist() == [hosts("10.1.0.7", 0)[1]]


@pytest.mark.parametrize("wait_for_end", [False, True])
def test_known_service_in_new_direction_is_reported(wait_for_end):
    inbound = generate_periodic_sessions("203.0.113.5", 443, dst="10.1.0.7")
    novelty_verdicts = get_novelty_verdicts(generate_baseline(), inbound, wait_for_end=wait_for_end)
    assert "network: direction outside to inside (" in novelty_verdicts["203.0.113.5"]["reason"]


@pytest.mark.parametrize(
    "traffic",
    [
        pytest.param(generate_periodic_sessions(port=443), id="known service"),
        pytest.param(generate_periodic_sessions(start=HOUR_SECONDS // 2, count=500), id="starts in warm-up"),
        pytest.param(generate_periodic_sessions(count=3), id="too few connections"),
        pytest.param(generate_periodic_sessions(interval=0.01), id="single burst"),
        pytest.param(generate_smtp_syns("10.1.0.7", 40000, 50), id="failed"),
        pytest.param(
            build_probes(generate_smtp_syns("192.0.2.1", 4000, 90), OPEN), id="half-open, maybe spoofed"
        ),
    ],
)
def test_insignificant_traffic_consumes_no_alert_budget(traffic):
    monitor = get_monitor(generate_baseline(), traffic, alerts_per_hour=100)
    assert monitor["state"] == "watching"
    assert monitor["alerts"] == 0
    assert monitor["over_budget"] == 0


@pytest.mark.parametrize(("alerts_per_hour", "expected_alerts"), [(0.25, 1), (1, 2), (2, 4), (10, 6)])
def test_alerts_are_rate_limited(alerts_per_hour, expected_alerts):
    start_times = [hour * HOUR_SECONDS + offset for hour in (2, 4) for offset in (0, 300, 600)]
    new_services = [
        generate_periodic_sessions(hosts("10.1.0.1", index), 7000 + index, start)
        for index, start in enumerate(start_times)
    ]
    monitor = get_monitor(generate_baseline(hours=5), *new_services, alerts_per_hour=alerts_per_hour)
    assert monitor["alerts"] == expected_alerts
    assert monitor["over_budget"] == len(new_services) - expected_alerts


def test_new_flow_size_is_reported():
    connections = track_connections(generate_baseline(), generate_periodic_sessions(port=443))
    connections["src_bytes"][connections["dst_lo"] == hosts("198.51.100.9", 0)[1]] = 50_000_000
    (finding,) = create_algorithm().observe(connections)
    assert finding.features["new_features"] == ["bytes_sent"]
    assert "bytes sent 50000000" in finding.reason


@pytest.mark.parametrize("agent", ["som-i", "som-n", "kmeans-n", "sart-n", "kmeans-c"])
def test_every_agent_reports_new_service(agent):
    connections = track_connections(generate_baseline(), generate_periodic_sessions(count=40))
    findings = create_algorithm(agent=agent).observe(connections)
    assert [finding.subject for finding in findings] == ["10.1.0.7"]


def test_findings_do_not_depend_on_batching_or_restarts():
    connections = track_connections(generate_baseline(), generate_periodic_sessions())
    findings = []
    state = create_algorithm().save()
    for batch in np.array_split(connections, 200):
        restarted = create_algorithm()
        restarted.load(state)
        findings += restarted.observe(batch)
        state = restarted.save()
    assert findings == list(create_algorithm().observe(connections))
    assert len(findings) == 1


def test_corrupt_timestamp_does_not_end_warm_up():
    baseline = scenarios.generate_browsing(np.random.default_rng(0), 9000, 30, 600)
    connections = track_connections(baseline, generate_periodic_sessions(start=400))
    connections["time"][100] += 400 * DAY
    assert list(create_algorithm().observe(connections)) == []
