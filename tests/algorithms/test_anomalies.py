"""Service and sequence anomaly models, from `cisa train` to incidents."""

import json

import numpy as np
import pytest

from cisa.algorithms.anomalies.alarms import AnomalyOptions
from cisa.algorithms.anomalies.algorithm import SequenceAnomalies, ServiceAnomalies
from cisa.algorithms.contract import Context
from cisa.config import Config
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.errors import CisaError
from cisa.inputs.reader import InputStats
from cisa.inputs.table.opening import SYMBOL_NAMES, unpack_symbols
from cisa.learning.anomalies.model import load_anomaly_model
from cisa.learning.anomalies.profile import Examples
from cisa.offline.analysis import iter_events
from cisa.records import ACK, DAY, PSH, URG, concatenate_rows
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import build_sessions, hosts, merge_by_time, packets
from cisa.testing import check
from tests.support import build_records, parse_json_lines, run_analysis, run_cli

WEB_SERVER = "10.3.0.80"
SSH_SERVER = "10.3.1.22"  # also serves SMTP
ATTACKER_ADDRESS = "10.1.0.66"
PAYLOAD_BYTES_BY_PORT = {80: (300, 1200), 22: (60, 60), 25: (1200, 60)}  # (request, response)
MODEL_NAMES = ["service", "sequence"]


def generate_sessions(rng, count, port, first_server, client=None, payload_port=None):
    """Generate sessions to three consecutive servers, with the payload sizes of `payload_port` or `port`."""
    clients = client or hosts("10.1.0.1", rng.integers(0, 30, count))
    times = rng.uniform(0, 600, count)
    servers = hosts(first_server, rng.integers(0, 3, count))
    syn_packets = packets(times, clients, servers, scenarios.sample_client_ports(rng, count), port)
    mean_sizes = PAYLOAD_BYTES_BY_PORT[payload_port or port]
    payload_sizes = [(size * rng.uniform(0.8, 1.2, count)).astype(int) for size in mean_sizes]
    return build_sessions(syn_packets, *payload_sizes)


def generate_normal_traffic(seed):
    rng = np.random.default_rng(seed)
    return merge_by_time(
        generate_sessions(rng, 1000, 80, WEB_SERVER),
        generate_sessions(rng, 500, 22, SSH_SERVER),
        generate_sessions(rng, 500, 25, SSH_SERVER),
    )


def generate_attack(port, first_server, payload_port=None):
    return generate_sessions(np.random.default_rng(0), 1, port, first_server, ATTACKER_ADDRESS, payload_port)


def generate_tunnel():
    """Generate one session to a web server that has the payload sizes of SSH."""
    return generate_attack(80, WEB_SERVER, payload_port=22)


def get_end_events(*traffic):
    events = iter_events([build_records(*traffic)], Config(), InputStats(), needs_end_events=True)
    return concatenate_rows([batch.end_events for batch, _ in events])


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("anomalies")
    write_pcap(directory / "normal.pcap", generate_normal_traffic(0))
    write_pcap(directory / "tunnel.pcap", generate_tunnel())
    for model_name in MODEL_NAMES:
        options = ("--anomaly", f"{model_name}s", "--known-attacks", directory / "tunnel.pcap")
        result = run_cli("train", directory / "normal.pcap", *options, "--out", directory / model_name)
        assert result.returncode == 0, result.stderr
    return directory


def analyze_with_model(model_directory, model_name, *traffic, **options):
    options = {"file": str(model_directory / model_name), **options}
    return run_analysis(*traffic, config=Config(algorithms={f"{model_name}_anomalies": options}))


def get_attacker_reason(model_directory, model_name, attack):
    """Analyse `attack` among normal traffic, and return the reason of the attacker's anomaly verdict."""
    analysis = analyze_with_model(model_directory, model_name, generate_normal_traffic(1), attack)
    verdicts = analysis.report.iter_verdicts(include_all=False)
    (verdict,) = (verdict for verdict in verdicts if verdict["source"] == ATTACKER_ADDRESS)
    assert verdict["class"] == "anomaly"
    return verdict["reason"]


def test_end_event_contains_the_first_packets():
    session = build_sessions(packets(0, ATTACKER_ADDRESS, WEB_SERVER, 40000, 80), 10, 1400)
    (symbols,) = unpack_symbols(get_end_events(session)["opening"])
    expected = "> SYN, < SYN, > under 64 bytes, < 1024 bytes or more, > FIN, < FIN"
    assert ", ".join(SYMBOL_NAMES[symbol] for symbol in symbols if symbol) == expected


def test_similar_hosts_share_a_tree(model_directory):
    groups = load_anomaly_model(model_directory / "service").profile.groups
    assert sorted(sorted(group.hosts) for group in groups) == [
        ["10.3.0.80", "10.3.0.81", "10.3.0.82"],
        ["10.3.1.22", "10.3.1.23", "10.3.1.24"],
    ]


@pytest.mark.parametrize(
    ("attack", "expected_reason"),
    [
        (generate_attack(22, SSH_SERVER, payload_port=25), "it uses ssh, where smtp was predicted"),
        (generate_attack(22, WEB_SERVER), "it uses ssh, where http was predicted"),  # normal for other hosts
        (generate_tunnel(), "it uses http with dst_"),
    ],
)
def test_service_model_reports_an_atypical_connection(model_directory, attack, expected_reason):
    assert expected_reason in get_attacker_reason(model_directory, "service", attack)


def test_sequence_model_reports_the_unlikely_packet_and_the_nearest_attack(model_directory):
    reason = get_attacker_reason(model_directory, "sequence", generate_tunnel())
    assert "[http > under 128 bytes] after [http > SYN, http < SYN]" in reason
    assert "the nearest known attack is tunnel" in reason


def test_sequence_model_reports_urgent_data_in_a_session_of_normal_sizes(model_directory):
    attack = generate_attack(80, WEB_SERVER)
    attack["flags"][np.flatnonzero(attack["flags"] == PSH | ACK)[0]] |= URG
    assert "odd packet" in get_attacker_reason(model_directory, "sequence", attack)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
@pytest.mark.parametrize("rate", [0.001, 0.05])
def test_new_normal_traffic_stays_near_the_false_alarm_rate(model_directory, model_name, rate):
    analysis = analyze_with_model(model_directory, model_name, generate_normal_traffic(2), false_alarms=rate)
    monitor = analysis.summaries[f"{model_name}_anomalies"]
    assert monitor["scored"] >= 1990
    assert monitor["alarms"] <= 2 * rate * monitor["scored"] + 2


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_spoofed_attempts_are_not_scored(model_directory, model_name):
    flood = scenarios.generate_spoofed_syns(np.random.default_rng(0), 500, 1)
    monitor = analyze_with_model(model_directory, model_name, flood).summaries[f"{model_name}_anomalies"]
    assert monitor["scored"] == 0
    assert monitor["not_scored"] == 500


def test_connections_that_lost_packets_to_load_shedding_are_not_scored(model_directory):
    context = Context([], DAY, 16, 1 << 20)
    end_events = get_end_events(generate_tunnel())
    algorithm = SequenceAnomalies(AnomalyOptions(str(model_directory / "sequence")), context)
    assert algorithm.observe(end_events)
    context.pressure = DegradationLevel.SKIP_ESTABLISHED
    algorithm.review(int(end_events["time"][0]) + 1, False)
    context.pressure = DegradationLevel.FULL
    assert not algorithm.observe(end_events)


def test_predict_prints_the_same_score_as_the_live_algorithm(model_directory):
    model_path = model_directory / "service"
    (prediction,) = parse_json_lines(
        run_cli("predict", model_path, model_directory / "tunnel.pcap", "--json").stdout
    )
    expected = load_anomaly_model(model_path).profile.score_examples(
        Examples(get_end_events(generate_tunnel()))
    )
    assert prediction["src_ip"] == ATTACKER_ADDRESS
    assert prediction["class"] == "anomaly"
    assert prediction["score"] == pytest.approx(expected.scores[0], abs=1e-4)


def test_model_of_another_profile_type_is_rejected_at_start(model_directory):
    sequence_model = str(model_directory / "sequence")
    with pytest.raises(CisaError, match=r"algorithms\.service_anomalies: .* not a model of services"):
        analyze_with_model(model_directory, "service", generate_normal_traffic(1), file=sequence_model)


def test_tree_with_a_cycle_is_rejected(model_directory, tmp_path):
    model = json.loads((model_directory / "service").read_text())
    model["profile"]["network"]["nodes"][0]["below"] = 0
    (tmp_path / "model").write_text(json.dumps(model))
    with pytest.raises(CisaError, match="damaged"):
        load_anomaly_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("algorithm_class", "model_name"), [(ServiceAnomalies, "service"), (SequenceAnomalies, "sequence")]
)
def test_algorithm_satisfies_the_plugin_contract(model_directory, algorithm_class, model_name):
    check(algorithm_class, file=str(model_directory / model_name))
