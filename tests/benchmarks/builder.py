"""Measure the verdict lag of a daemon with and without a training job, and the cost of feedback."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from cisa.incidents.feedback.classifier import MAX_EXAMPLES_PER_CLASS, Example, FeedbackClassifier
from cisa.synthetic.office import generate_office_traffic, generate_port_scan
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import merge_by_time
from tests.outputs.factories import build_incident
from tests.support import Daemon, append_text, format_port_scan_log, wait_until

SCANNER = "203.0.113.9"
ROUND_COUNT = 4
PROBES_PER_PHASE = 10


def measure_verdict_seconds(daemon, log, index):
    """Append a scan from a new source to `log`, and return the time until the API has its verdict."""
    source = f"100.64.{index}.1"
    start_time = time.monotonic()
    append_text(log, format_port_scan_log(source, range(1, 41), start=4000 + index))
    while daemon.get_verdict(source)["class"] != "port_scan":
        time.sleep(0.005)
    return time.monotonic() - start_time


def measure_lag(directory):
    rng = np.random.default_rng(0)
    scan = generate_port_scan(rng, SCANNER, "10.3.0.80", 200, 2000)
    capture = write_pcap(
        directory / "day.pcap", merge_by_time(generate_office_traffic(rng, 5000, 3600), scan)
    )
    log = directory / "firewall.log"
    log.touch()
    with Daemon(directory, "--replay", capture, "--follow", log) as daemon:
        wait_until(lambda: daemon.get("/api/status")["history"]["connections"] > 16_000)
        [incident] = wait_until(lambda: daemon.get(f"/api/incidents?q=source:{SCANNER}&class=port_scan"))
        body = json.dumps({"resolution": "true_positive"})
        daemon.send_request(f"/api/incidents/{incident['id']}/resolution", "POST", body)
        daemon.send_request("/api/models/mine", "POST", "{}")
        wait_until(lambda: daemon.get("/api/models")["draft"], 300)
        samples = {"idle": [], "training": []}
        for index in range(2 * ROUND_COUNT * PROBES_PER_PHASE):
            is_training = index // PROBES_PER_PHASE % 2
            daemon.send_request(f"/api/models/{'train' if is_training else 'cancel'}", "POST", "{}")
            time.sleep(rng.uniform(0.1, 0.3))
            samples["training" if is_training else "idle"].append(measure_verdict_seconds(daemon, log, index))
    for phase, seconds in samples.items():
        median, high = 1000 * np.percentile(seconds, [50, 90])
        print(f"Time to a verdict, {phase}: median {median:.0f} ms, 90th percentile {high:.0f} ms")


def measure_feedback():
    classifier = FeedbackClassifier()
    for index in range(MAX_EXAMPLES_PER_CLASS):
        finding = build_incident("", dest_ip="10.0.0.5", dest_port=1 + index % 10, proto="tcp").finding
        classifier.learn_example(
            Example(str(index), is_true_positive=False, is_inside=False, finding=finding)
        )
    for name, port in (("similar to 10", 1), ("similar to none", 80)):
        incident = build_incident("new", "medium", dest_ip="10.0.0.5", dest_port=port, proto="tcp")
        start_time = time.process_time()
        for _ in range(1000):
            classifier.adjust_severity(incident, is_inside=False)
        print(f"Feedback, {name}: {1000 * (time.process_time() - start_time):.0f} us of CPU time per finding")


if __name__ == "__main__":
    measure_feedback()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_lag(Path(temporary_directory))
