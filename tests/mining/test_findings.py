"""The baseline, and the intrusion-only patterns, features and labels that are mined against it."""

import numpy as np
import pytest

from cisa.features.connections.definitions import Definition
from cisa.learning.mining.auto_labelling import mark_attack_records
from cisa.learning.mining.baseline import build_baseline
from cisa.learning.mining.miner import run_mining
from cisa.learning.mining.patterns import Focus, SearchSettings
from cisa.synthetic.office import (
    generate_office_traffic,
    generate_password_guessing,
    generate_port_scan,
    generate_web_sessions,
)
from cisa.synthetic.scenarios import generate_spoofed_syns
from tests.mining.scenarios import build_audit

DAY_SECONDS = 86_400


@pytest.fixture(scope="module")
def baseline():
    rng = np.random.default_rng(0)
    return build_baseline(
        build_audit(*(generate_office_traffic(rng, 1500, 3600, day * DAY_SECONDS) for day in range(5))),
        SearchSettings(),
    )


def generate_sample(generate_attack, seed=1):
    """Return audit records of office traffic mixed with the packets of `generate_attack(rng)`."""
    rng = np.random.default_rng(seed)
    return build_audit(generate_office_traffic(rng, 500, 1200), *generate_attack(rng))


def test_baseline_stops_when_days_add_few_patterns(baseline):
    assert baseline.is_stable
    assert 3 <= len(baseline.days) < 5
    assert sum(day.new_pattern_count for day in baseline.days) == len(baseline.patterns)


def test_a_baseline_that_keeps_changing_is_not_stable():
    rng = np.random.default_rng(0)
    days = [
        generate_web_sessions(rng, day * DAY_SECONDS + np.arange(600.0), "10.0.0.1", "10.0.0.2", 80 + day)
        for day in range(4)
    ]
    unstable_baseline = build_baseline(build_audit(*days), SearchSettings())
    assert len(unstable_baseline.days) == 4
    assert not unstable_baseline.is_stable


def test_a_syn_flood_gives_the_episode_and_the_three_features_of_the_paper(baseline):
    result = run_mining(
        "", generate_sample(lambda rng: [generate_spoofed_syns(rng, 500, 5)]), SearchSettings(), baseline
    )
    top_episode = result.group_by_focus()[Focus(("service",), ("dst_host",), 2)][0]
    assert (
        str(top_episode.pattern)
        == "(service=http, flag=S0), (service=http, flag=S0) ==> (service=http, flag=S0)"
    )
    assert top_episode.pattern.confidence > 0.93
    assert top_episode.score == 0.3
    assert [feature.definition for feature in result.constructed_features.values()] == [
        Definition("count", ("dst_host",), 2),
        Definition("percent", ("dst_host",), 2, share=("service",)),
        Definition("percent", ("dst_host",), 2, flag=("S0",)),
    ]


def test_port_scan_is_mined_with_the_host_as_axis_and_reference(baseline):
    audit = generate_sample(lambda rng: [generate_port_scan(rng, "203.0.113.9", "10.3.0.81", 100, 500)])
    result = run_mining("", audit, SearchSettings(), baseline)
    groups = result.group_by_focus()
    assert (
        groups[Focus(("dst_host",), ("dst_host",), 2)][0].pattern.itemsets
        == ((("dst_host", "10.3.0.81"), ("flag", "REJ")),) * 3
    )
    assert not any(focus and focus.axis == ("service",) for focus in groups)
    assert {"dst_host_2s_count", "dst_host_2s_percent_REJ"} <= result.constructed_features.keys()


@pytest.mark.parametrize("seed", range(3))
def test_more_normal_traffic_has_no_intrusion_only_pattern(baseline, seed):
    assert run_mining("", generate_sample(lambda _: [], 10 + seed), SearchSettings(), baseline).patterns == []


@pytest.mark.parametrize(
    "generate_attack",
    [
        lambda rng: [generate_spoofed_syns(rng, 400, 60)],
        lambda rng: [generate_port_scan(rng, "203.0.113.9", "10.3.0.81", 100, 400)],
        lambda rng: [generate_password_guessing(rng, "203.0.113.9", "10.3.0.80", 100, 400, 2)],
    ],
)
def test_patterns_mark_the_attack_and_not_the_clients_of_its_victim(baseline, generate_attack):
    audit = generate_sample(generate_attack)
    is_marked = mark_attack_records(
        run_mining("", audit, SearchSettings(), baseline).patterns, audit, baseline
    )
    sources = audit.attributes["src_host"]
    is_client = np.array([sources.format_code(code).startswith("10.1.") for code in sources.codes])
    assert is_marked[~is_client].mean() > 0.95
    assert is_marked[is_client].mean() < 0.005
