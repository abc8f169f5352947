"""`cisa run` on real links and sockets, in network namespaces without external routes."""

import subprocess

import numpy as np

from cisa.records import ACK, RST, UDP
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import build_replies, hosts, merge_by_time, packets
from tests.inputs.netflow_exports import run_softflowd
from tests.namespaces import create_veth_pairs, enter_network_namespace, require_programs, run_ip
from tests.support import Daemon, get_verdicts, parse_json_lines, run_cli, wait_until

ONLY_NET_RAW = ["setpriv", "--bounding-set=-all,+net_raw"]


def generate_traffic():
    """Return the packets that initiators sent, and the packets that they received."""
    rng = np.random.default_rng(5)
    scans, _ = scenarios.generate_scans(rng, 6, 60, 0.5)
    queries = packets(
        np.linspace(0, 0.5, 80), "10.1.0.200", hosts("10.2.9.1", np.arange(80)), 40000, 161, proto=UDP
    )
    all_packets = merge_by_time(
        scenarios.generate_browsing(rng, 300, 10, 0.5), scans, queries, build_replies(queries, 0)
    )
    is_request = all_packets["src_port"] >= 32768
    return all_packets[is_request], all_packets[~is_request]


def get_classes(verdicts):
    """Map sources to classes, except `too_early` ones, for which the daemon returns their group's verdict."""
    return {verdict["source"]: verdict["class"] for verdict in verdicts if verdict["class"] != "too_early"}


def has_classes(daemon, expected):
    return {source: daemon.get_verdict(source)["class"] for source in expected} == expected


def get_alerted_sources(daemon):
    return {alert["src_ip"] for alert in daemon.read_alerts()}


def test_a_replayed_capture_gives_the_verdicts_of_analyze(corpus, tmp_path):
    require_programs("tcpreplay")
    capture = corpus / "lab/scans.pcap"
    offline = parse_json_lines(run_cli("analyze", "--json", "--all", capture).stdout)
    expected = get_classes(verdict for verdict in offline if "members" not in verdict)
    with (
        enter_network_namespace(),
        create_veth_pairs("sensor") as peer_prefix,
        Daemon(tmp_path, "--interface", "sensor") as daemon,
    ):
        subprocess.run([*peer_prefix, "tcpreplay", "-qi", "far0", "--pps=10000", capture], check=True)
        wait_until(lambda: has_classes(daemon, expected))
        wait_until(
            lambda: len(daemon.get("/api/incidents")) == sum("incident" in verdict for verdict in offline)
        )


def test_a_tap_with_a_port_for_each_direction(tmp_path):
    require_programs("tcpreplay")
    directions = generate_traffic()
    expected = get_classes(get_verdicts(*directions).values())
    files = [write_pcap(tmp_path / f"{index}.pcap", direction) for index, direction in enumerate(directions)]
    arguments = "--interface", "tap0", "--interface", "tap1"
    with (
        enter_network_namespace(),
        create_veth_pairs("tap0", "tap1") as peer_prefix,
        Daemon(tmp_path, *arguments) as daemon,
    ):
        subprocess.run([*peer_prefix, "tcpreplay", "-q2", "-i", "far0", "-I", "far1", *files], check=True)
        wait_until(lambda: has_classes(daemon, expected))
        assert expected["10.1.0.200"] == "normal"
        assert "only one direction" not in daemon.log


def test_nmap_raises_an_alert_after_the_link_was_down(tmp_path):
    require_programs("nmap", "setpriv")
    arguments = "--interface", "sensor", "--filter", "not host 192.0.2.3"
    with (
        enter_network_namespace(),
        create_veth_pairs("sensor") as peer_prefix,
        Daemon(tmp_path, *arguments, prefix=ONLY_NET_RAW) as daemon,
    ):
        run_ip("link set sensor down")
        wait_until(lambda: "sensor is down" in daemon.log)
        run_ip("link set sensor up")
        run_ip("address add 192.0.2.1/24 dev sensor")
        for source in ("192.0.2.3", "192.0.2.2"):
            run_ip(f"address add {source}/24 dev far0", peer_prefix)
            nmap = f"nmap -n -Pn -sS -p 1-200 -e far0 -S {source} 192.0.2.1"
            subprocess.run([*peer_prefix, *nmap.split()], check=True, capture_output=True, timeout=60)
        assert wait_until(lambda: get_alerted_sources(daemon)) == {"192.0.2.2"}
        assert daemon.get_verdict("192.0.2.2")["class"] == "port_scan"
        assert daemon.stop_process() == 0


def test_softflowd_as_a_live_exporter(tmp_path):
    directions = generate_traffic()
    expected = get_classes(get_verdicts(*directions).values())
    answered = {source: label for source, label in expected.items() if "scan" in label or label == "normal"}
    with enter_network_namespace(), Daemon(tmp_path, "--netflow", "127.0.0.1:2055") as daemon:
        run_softflowd(
            write_pcap(tmp_path / "both.pcap", merge_by_time(*directions)), "127.0.0.1:2055", "-v", "9"
        )
        wait_until(lambda: has_classes(daemon, answered))
        wait_until(
            lambda: (
                get_alerted_sources(daemon) == {source for source in answered if "scan" in answered[source]}
            )
        )


def test_unpaired_flow_records_survive_a_restart(tmp_path):
    probes = packets(np.linspace(0, 1, 40), "192.0.2.66", "10.2.0.5", 40000, 1 + np.arange(40))
    arguments = "--netflow", "127.0.0.1:2055"
    with enter_network_namespace():
        with Daemon(tmp_path, *arguments) as daemon:
            run_softflowd(write_pcap(tmp_path / "probes.pcap", probes), "127.0.0.1:2055")
            wait_until(lambda: daemon.get_metric("cisa_records_processed_total") == 40)
            assert (daemon.stop_process(), daemon.read_alerts()) == (0, [])
        with Daemon(tmp_path, *arguments) as daemon:
            run_softflowd(
                write_pcap(tmp_path / "resets.pcap", build_replies(probes, RST | ACK)), "127.0.0.1:2055"
            )
            wait_until(lambda: daemon.get_verdict("192.0.2.66")["features"].get("failed_targets") == 40)
