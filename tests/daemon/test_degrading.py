import numpy as np

from cisa.addresses import split_address
from cisa.daemon.scheduling.degradation import DegradationController, DegradationLevel
from cisa.daemon.scheduling.load_shedder import LoadShedder
from cisa.inputs.shedding import SAMPLING_INTERVAL, SamplerState, shed_records
from cisa.inputs.suspects import SUSPECT_SCORE
from cisa.inputs.table.flows import FlowTable
from cisa.records import NO_EVIDENCE, REVISION, Outcome, concatenate_rows
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import OPEN, RESET, build_probes, build_sessions, hosts, merge_by_time, packets
from tests.support import Daemon, build_records, wait_until

SCANNER_ADDRESS = "203.0.113.9"


def get_outcomes(records, loss_rate=0.0):
    table = FlowTable(1 << 16, 3)
    table.set_loss_rate(loss_rate)
    events = concatenate_rows([table.track_records(records).outcome_events, table.flush().outcome_events])
    return events["outcome"][events["marks"] & (NO_EVIDENCE | REVISION) == 0]


def test_degradation_level_rises_and_falls_one_step_at_a_time():
    controller = DegradationController()
    levels = []
    for step in range(300):
        lag, utilization = (0.4, 1.0) if step < 20 else (0.0, 0.0)
        controller.update_level(step / 8, lag, utilization, is_losing_input=15 <= step < 20)
        if not levels or levels[-1] != controller.level:
            levels.append(controller.level)
    assert levels == [DegradationLevel.FULL, 1, 2, 3, 4, 5, 4, 3, 2, 1, DegradationLevel.FULL]


def test_sampling_keeps_probes_with_their_responses_and_all_other_sources():
    scan = build_probes(
        packets(np.arange(4000) / 1e3, SCANNER_ADDRESS, "10.0.0.5", 40000, 1 + np.arange(4000)), RESET
    )
    clients = build_sessions(
        packets(np.arange(100) / 1e3, "10.1.0.7", hosts("10.0.0.1", np.arange(100)), 50000, 80)
    )
    records = build_records(scan, clients)
    shed_counts = np.zeros(3, np.int64)
    retained = shed_records(
        records, SamplerState.from_heavy_sources(np.array([split_address(SCANNER_ADDRESS)])), shed_counts
    )
    counts = np.bincount(get_outcomes(records[:retained]), minlength=len(Outcome))
    assert (shed_counts[0], counts[Outcome.ACCEPTED], counts[Outcome.UNANSWERED]) == (200, 100, 0)
    assert 0.7 < counts[Outcome.REFUSED] * SAMPLING_INTERVAL / 4000 < 1.3


def test_overload_drops_whole_connections_while_the_keep_rate_changes():
    indices = np.arange(4000)
    syns = packets(indices / 1e3, "10.1.0.7", hosts("10.0.0.1", indices % 20), 50000 + indices, 80)
    shedder = LoadShedder()
    batches = np.array_split(build_records(build_sessions(syns)), 400)
    retained = [shedder(batch, index / 100, 0.35 + 0.55 * (index % 2)) for index, batch in enumerate(batches)]
    counts = np.bincount(get_outcomes(concatenate_rows(retained)), minlength=len(Outcome))
    assert 600 < counts[Outcome.ACCEPTED] + counts[Outcome.HALF_OPEN] < 2400
    assert counts[Outcome.UNANSWERED] == 0
    assert sum(map(len, retained)) + sum(shedder.shed_counts.values()) == 40_000


def test_shedding_drops_flood_records_before_scanner_records():
    rng = np.random.default_rng(1)
    scans, _ = scenarios.generate_scans(rng, 20, 60, 2)
    shedder = LoadShedder()
    batches = np.array_split(build_records(scans, scenarios.generate_spoofed_syns(rng, 100_000, 2)), 99)
    retained = concatenate_rows([shedder(batch, index / 50, 0.98) for index, batch in enumerate(batches)])
    spoofed_count = (retained["dst_lo"] == split_address("10.3.0.80")[1]).sum()
    assert spoofed_count < 6000
    assert len(retained) - spoofed_count > 0.85 * len(scans)


def shed_for_capacity(records, batch_count, capacity):
    """Shed `records` in batches 20 ms apart, for a queue that drains by `capacity` records per batch.

    Return the retained records, and the queue's fill ratio after each batch.
    """
    shedder = LoadShedder()
    retained = []
    fill_ratios = [0.0]
    for index, batch in enumerate(np.array_split(records, batch_count)):
        retained.append(shedder(batch, 1 + index / 50, fill_ratios[-1]))
        fill_ratios.append(max(fill_ratios[-1] + (len(retained[-1]) / capacity - 1) / 35, 0))
    return concatenate_rows(retained), fill_ratios


def test_overload_keeps_the_attempts_of_failing_sources_with_their_answers():
    rng = np.random.default_rng(1)
    indices = np.arange(100_000)
    targets = hosts("10.0.0.1", rng.integers(0, 1 << 20, len(indices)))
    clients = hosts("10.64.0.1", rng.integers(0, 5000, len(indices)))
    sessions = build_sessions(packets(indices / 10_000, clients, targets, 32768 + indices % 28_000, 443))
    probes = np.arange(40)
    syns = packets(7 + probes / 50, SCANNER_ADDRESS, hosts("10.32.0.1", probes), 40000 + probes, 22)
    records = build_records(sessions, build_probes(syns, RESET))

    retained, fill_ratios = shed_for_capacity(records, 500, len(records) // 5000)
    assert len(retained) < 0.2 * len(records)
    assert all(0.3 < fill_ratio < 0.7 for fill_ratio in fill_ratios[400:])
    counts = np.bincount(get_outcomes(retained), minlength=len(Outcome))
    assert counts[Outcome.REFUSED] >= len(probes) - SUSPECT_SCORE - 1
    assert counts[Outcome.UNANSWERED] == 0


def test_preferring_failed_sources_does_not_raise_their_failure_ratio():
    rng = np.random.default_rng(1)
    indices = np.arange(100_000)
    clients = hosts("10.64.0.1", rng.integers(0, 200, len(indices)))
    targets = hosts("10.0.0.1", rng.integers(0, 1 << 20, len(indices)))
    syns = packets(indices / 10_000, clients, targets, 32768 + indices % 28_000, 443)
    records = build_records(build_probes(syns, rng.choice([OPEN, RESET], len(indices))))

    retained, _ = shed_for_capacity(records, 500, len(records) // 2500)
    outcomes = get_outcomes(retained)
    assert 10_000 < len(outcomes) < 30_000
    assert 0.47 < np.mean(outcomes == Outcome.REFUSED) < 0.53


def test_input_loss_discounts_unanswered_attempts():
    traffic = build_sessions(
        packets(np.arange(2000) / 1e3, "10.1.0.7", hosts("10.0.0.1", np.arange(2000)), 50000, 80)
    )
    records = build_records(traffic)
    records = records[np.random.default_rng(1).random(len(records)) > 0.8]
    count_without_loss = (get_outcomes(records) == Outcome.UNANSWERED).sum()
    count_with_loss = (get_outcomes(records, 0.8) == Outcome.UNANSWERED).sum()
    assert count_without_loss > 100
    assert count_with_loss <= count_without_loss / 25 + 1


def test_overload_is_counted_and_full_precision_returns(tmp_path):
    rng = np.random.default_rng(1)
    traffic = merge_by_time(
        scenarios.generate_spoofed_syns(rng, 1_500_000, 2),
        scenarios.generate_browsing(rng, 20_000, 5000, 2),
    )
    capture = write_pcap(tmp_path / "burst.pcap", traffic)
    with Daemon(tmp_path, "--replay", capture, "--rate", "1e9", config="memory_mb = 384") as daemon:
        series_count = len(daemon.get_samples())

        def count_accounted_records():
            return sum(
                daemon.get_metric(f"cisa_records_{disposition}_total")
                for disposition in ("processed", "shed", "rejected")
            )

        wait_until(
            lambda: (
                count_accounted_records() == daemon.get_metric("cisa_records_received_total") == len(traffic)
            )
        )
        assert daemon.get_metric("cisa_records_shed_total") > 0
        wait_until(
            lambda: daemon.get_metric("cisa_degradation") == daemon.get_metric("cisa_queue_depth") == 0
        )
        assert [daemon.get_metric("cisa_sources", level=str(level)) for level in (1, 2, 3)] == [0, 0, 0]
        wait_until(lambda: [incident["class"] for incident in daemon.get("/api/incidents")] == ["flood"])
        assert len(daemon.get_samples()) == series_count
