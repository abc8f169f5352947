"""Auto-focus with and without the attack taxonomy, trained on one real trace and tested on others."""

import time

import numpy as np

from cisa.config import Config
from cisa.learning.mining.auto import Traffic, run_auto_focus
from cisa.learning.mining.patterns import SearchSettings
from cisa.learning.model.costs import load_default_costs
from cisa.learning.training.settings import Settings
from cisa.learning.training.trainer import train_model
from tests.benchmarks.labelled_traces import encode_labels, measure_flagged_fractions, read_trace
from tests.benchmarks.timing import print_table

BASELINE_TRACE = "benign-ubuntu"
BENIGN_TRACES = ("benign-hue", "benign-phone-hour", "ctu-011")
# The training trace, and the test traces of the same attack type.
EXPERIMENTS = (
    ("ctu-008", ("ctu-011", "scan-nmap-lan")),
    ("brute-ssh-server-0419", ("brute-ssh-server-0421",)),
    ("beacon-njrat", ("beacon-android-udp", "beacon-hakai", "beacon-trickbot-week")),
    ("beacon-trickbot-week", ("beacon-android-udp", "beacon-hakai", "beacon-njrat")),
)


def build_traffic(name):
    return Traffic(name, read_trace(name).events, Config().answer_seconds)


def run_experiment(training_name, test_names, search):
    """Train as `cisa train --auto` does, and return the cells of one table row."""
    costs = load_default_costs()
    sample = build_traffic(training_name)
    baseline = build_traffic(BASELINE_TRACE)

    def get_labels(connections):
        return encode_labels(read_trace(training_name).label_connections(connections))

    start_time = time.process_time()
    result = run_auto_focus(sample, baseline, get_labels, "", {}, search, costs)
    cpu_seconds = time.process_time() - start_time
    definitions = result.selected_definitions
    settings = Settings(max_false_alarm_rate=0) if definitions else Settings()
    model = train_model(result.table, costs, settings).with_definitions(definitions)
    detected = measure_flagged_fractions(model, test_names, is_attack=True)
    false_alarms = measure_flagged_fractions(model, BENIGN_TRACES, is_attack=False)
    trial_count = len(result.selection.trials)
    return trial_count, f"{cpu_seconds:.1f}", f"{np.mean(detected):.1%}", f"{np.mean(false_alarms):.2%}"


if __name__ == "__main__":
    run_experiment(*EXPERIMENTS[2], SearchSettings(use_taxonomy=True))  # loads the kernels before timing
    rows = [
        (training_name, title, *run_experiment(training_name, test_names, search))
        for training_name, test_names in EXPERIMENTS
        for title, search in (("default", SearchSettings()), ("taxonomy", SearchSettings(use_taxonomy=True)))
    ]
    print_table(("Trained on", "Search", "Trials", "CPU s", "Detected", "False alarms"), rows)
