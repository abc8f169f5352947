"""Each algorithm continues from the state that format 1 saved."""

import pytest

from cisa.algorithms.contract import Context, Finding, Sources
from cisa.algorithms.registry import load_factories
from cisa.config import PRIVATE_NETWORKS, parse_networks
from cisa.records import DAY
from tests.released.samples import normalize_state, read_checkpoint, read_continuation, read_json

RECORDED = read_json("algorithms.json")
UPGRADE_OPTIONS = {"curiosity": {"incidents": True}}  # as the changelog describes
CONNECTION_ALGORITHMS = [name for name in RECORDED if name != "river"]


@pytest.fixture(autouse=True)
def working_directory(daemon_samples, monkeypatch):
    """The recorded options name the model files by relative path."""
    monkeypatch.chdir(daemon_samples)


def create_algorithm(name):
    factories = load_factories({name: RECORDED[name]["options"] | UPGRADE_OPTIONS.get(name, {})})
    return factories[name](Context(parse_networks(PRIVATE_NETWORKS), DAY, slots=1024, memory=1 << 24))


def read_state(daemon_samples, name):
    return read_checkpoint(daemon_samples / "checkpoint")["algorithms"][name]


def restore_algorithm(daemon_samples, name):
    algorithm = create_algorithm(name)
    algorithm.load(read_state(daemon_samples, name))
    return algorithm


def collect_findings(algorithm, batch):
    """Pass the events in `batch` to `algorithm`, end its input, and summarize each finding."""
    results = []
    if algorithm.events in ("early", "both"):
        results += algorithm.observe(batch["early"])
    if algorithm.events in ("end", "both"):
        results += algorithm.observe_ends(batch["ends"])
    results += algorithm.review(batch["clock"], True)
    return [summarize_finding(result) for result in results if isinstance(result, Finding)]


def summarize_finding(finding: Finding):
    return {
        "subject": finding.subject,
        "label": finding.label,
        "first_seen": finding.first_seen,
        "last_seen": finding.last_seen,
        "member_count": len(finding.members),
        "attempts": finding.features.get("attempts"),
    }


def drop_later_keys(state, sample):
    """Return `state` without the dictionary keys, at any depth, that format 1 did not have."""
    if isinstance(sample, dict):
        return {key: drop_later_keys(state[key], value) for key, value in sample.items()}
    if isinstance(sample, list):
        return [drop_later_keys(*pair) for pair in zip(state, sample, strict=True)]
    return state


@pytest.mark.parametrize("name", RECORDED)
def test_state_saved_again_contains_sample(daemon_samples, name):
    sample = normalize_state(read_state(daemon_samples, name))
    saved_state = normalize_state(restore_algorithm(daemon_samples, name).save())
    assert drop_later_keys(saved_state, sample) == sample
    assert saved_state != normalize_state(create_algorithm(name).save())


@pytest.mark.parametrize("name", RECORDED)
def test_monitor_shows_recorded_values(daemon_samples, name):
    expected = RECORDED[name]["monitor"]
    monitor = restore_algorithm(daemon_samples, name).monitor()
    assert {key: monitor[key] for key in expected} == expected


@pytest.mark.parametrize("name", CONNECTION_ALGORITHMS)
def test_attack_that_spans_checkpoint_is_reported(daemon_samples, name):
    batch = read_continuation(daemon_samples, name)
    expected = RECORDED[name]["findings"]
    assert expected
    assert collect_findings(restore_algorithm(daemon_samples, name), batch) == expected
    findings_without_state = collect_findings(create_algorithm(name), batch)
    assert not any(finding in findings_without_state for finding in expected)


def test_river_model_needs_no_second_warm_up(daemon_samples):
    scanner = Sources(*read_continuation(daemon_samples, "river"))

    def classify_scanner(algorithm):
        (label,) = algorithm.judge(scanner).label
        return algorithm.classes[label]

    assert classify_scanner(restore_algorithm(daemon_samples, "river")) == "anomalous"
    assert classify_scanner(create_algorithm("river")) == "learning"
