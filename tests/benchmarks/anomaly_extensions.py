"""The `network` model against `services`, and `packets` against `patterns`, on real traces.

Training uses the first half of some benign traces. Attacks are ranked against the second half, and against
benign traces from other recordings, because an attack trace also differs by coming from another network.
"""

from typing import NamedTuple

import numpy as np

from cisa.learning.anomalies.evaluation import compute_detection_rate, compute_roc_auc
from cisa.learning.anomalies.model import PROFILE_CLASSES
from cisa.learning.anomalies.profile import Examples
from cisa.records import concatenate_rows
from tests.benchmarks.labelled_traces import read_trace
from tests.benchmarks.timing import print_table

FALSE_ALARM_RATE = 0.01


class Experiment(NamedTuple):
    profile_tags: tuple[str, str]  # the baseline, then its extension
    training_traces: tuple[str, ...]
    other_benign_traces: tuple[str, ...]
    attack_traces: tuple[str, ...]


EXPERIMENTS = (
    Experiment(
        ("services", "network"),
        ("benign-ubuntu", "benign-hue", "benign-home-proxy", "ctu-008"),
        ("ctu-011", "benign-phone-hour"),
        (
            "beacon-njrat",
            "beacon-trickbot-week",
            "beacon-android-udp",
            "exfil-android-44mb",
            "scan-nmap-lan",
            "brute-ssh-server-0419",
            "brute-ssh-server-0421",
        ),
    ),
    Experiment(
        ("patterns", "packets"),
        ("benign-blink-cam-01", "benign-schlage-lock-01", "benign-skype", "benign-dns-bulk"),
        ("benign-blink-cam-02", "benign-blink-cam-03"),
        (
            "beacon-staged-curl",
            "brute-ftp-zeek",
            "brute-ftp-site",
            "brute-ssh-lab",
            "brute-rdp-spray-41",
            "tunnel-iodine-short",
            "tunnel-dnscat2-cname",
            "tunnel-dnscat2-txt",
            "tunnel-dns2tcp",
            "tunnel-icmp",
            "scan-ping-sweep",
            "scan-udp",
        ),
    ),
)


def compute_scores(profile, connections):
    scores = profile.score_examples(Examples(connections)).scores
    return scores[~np.isnan(scores)]


def run_experiment(experiment):
    """Print the mean over the attack traces, so that a large trace counts no more than a small one."""
    splits = [
        np.array_split(read_trace(name).select_connections(is_attack=False), 2)
        for name in experiment.training_traces
    ]
    training = concatenate_rows([first for first, _ in splits])
    normal_sets = {
        "second half": [second for _, second in splits],
        "other traces": [
            read_trace(name).select_connections(is_attack=False) for name in experiment.other_benign_traces
        ],
    }
    attacks = {name: read_trace(name).select_connections(is_attack=True) for name in experiment.attack_traces}
    rows = []
    for tag in experiment.profile_tags:
        profile = PROFILE_CLASSES[tag].fit(Examples(training))
        scores_by_trace = {name: compute_scores(profile, records) for name, records in attacks.items()}
        attack_scores = [scores for scores in scores_by_trace.values() if len(scores)]
        for set_name, parts in normal_sets.items():
            normal = np.concatenate([compute_scores(profile, records) for records in parts])
            areas = [compute_roc_auc(normal, scores) for scores in attack_scores]
            rates = [compute_detection_rate(normal, scores, FALSE_ALARM_RATE) for scores in attack_scores]
            area_text = " ".join(f"{area:.2f}" for area in areas)
            rows.append(
                (
                    tag,
                    f"{set_name} ({len(normal):,})",
                    f"{np.mean(areas):.3f}",
                    f"{np.mean(rates):.1%}",
                    area_text,
                )
            )
    unscored_traces = [name for name, scores in scores_by_trace.items() if not len(scores)]
    print(f"Trained on {len(training):,} connections. No score for: {', '.join(unscored_traces) or 'none'}.")
    print_table(("Model", "Normal connections", "Area", "At 1%", "Area per attack trace"), rows)


if __name__ == "__main__":
    for experiment in EXPERIMENTS:
        run_experiment(experiment)
