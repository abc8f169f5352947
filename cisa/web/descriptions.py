"""The explanations that pages give of incident classes, built-in algorithms and their monitors."""

from typing import NamedTuple


class AlgorithmDescription(NamedTuple):
    title: str
    summary: str
    figures: dict[str, tuple[str, str]]  # the label and the explanation, by key of the monitor


CLASS_DESCRIPTIONS = {
    "ip_scan": "An IP scan looks for hosts that offer a service.",
    "port_scan": "A port scan looks for the services that a host offers.",
    "ip_and_port_scan": "This scan covers many hosts and many services.",
    "flood": "A flood exhausts its target. Its source addresses may be forged.",
    "brute_force": "Many short sessions with a login service suggest password guessing.",
    "beacon": "Regular connections to a destination that few hosts use suggest command and control.",
    "tunnel": "The volume does not fit the protocol, so it may carry other traffic.",
    "exfiltration": "An inside host sent an unusual amount of data to a destination outside.",
    "lateral_movement": "An inside host used remote administration services on other inside hosts.",
    "watchlist": "One end of the connection is on a configured watchlist.",
}

# Any algorithm with keyed tables has these, a plugin too.
COMMON_FIGURES = {
    "tables": ("State tables", "A row is one key that it tracks. Rows are evicted when its memory is full.")
}
_MODEL_FILE = ("Model file", "The file that it loaded.")
_ANOMALY_FIGURES = {
    "file": _MODEL_FILE,
    "false_alarms": ("False-alarm rate", "The fraction of normal traffic that the threshold lets alarm."),
    "threshold": ("Threshold", "The score above which a connection raises an alarm."),
    "scored": ("Scored", "Connections that it scored."),
    "near_misses": ("Near misses", "Connections that scored just below the threshold."),
    "not_scored": ("Not scored", "Connections that lack what the model needs."),
    "alarms": ("Alarms", "Connections that scored above the threshold."),
    "alarms_left_out": ("Alarms left out", "Alarms that opened no incident because its table was full."),
}


def _describe_detector(label: str) -> AlgorithmDescription:
    return AlgorithmDescription(label.replace("_", " ").capitalize(), CLASS_DESCRIPTIONS[label], {})


ALGORITHM_DESCRIPTIONS = {
    "rules": AlgorithmDescription(
        "Scan rules",
        "Classifies every source by what it tried and what failed.",
        {"classes": ("Sources by class", "The tracked sources, counted as on the Overview.")},
    ),
    "flood": AlgorithmDescription(
        "Floods",
        "Watches the rate of traffic to each host and network.",
        {"targets": ("Flooded targets", "The attempts or packets of each flood that it has reported.")},
    ),
    "clusters": AlgorithmDescription("Clusters", "Groups sources that behave alike. It raises no alert.", {}),
    "campaigns": AlgorithmDescription(
        "Distributed scans",
        "Finds quiet sources that divide a scan between them.",
        {
            "campaigns": ("Groups", "The distributed scans of the current window."),
            "probes": ("Probes", "The attempts in its log, which it searches for groups."),
            "probes_displaced": ("Probes displaced", "Attempts that left the log early because it was full."),
        },
    ),
    "model": AlgorithmDescription(
        "Trained model",
        "Classifies each connection with a model from `cisa train`.",
        {
            "file": _MODEL_FILE,
            "connections": ("Connections", "Connections that it classified."),
            "signals": ("Signals", "Verdicts of light models on sensors that it combined."),
            "partial": ("Partly classified", "Connections that were classified without some features."),
            "hits_left_out": ("Hits left out", "Hits that opened no incident because its table was full."),
            "feature_cost": ("Feature cost", "The mean cost of the features computed for a connection."),
            "deepest_level": ("Deepest level", "The costliest feature level that the current load allows."),
            "absent_features": ("Absent features", "Features of the model that this input cannot supply."),
            "classes": ("Connections by class", "What the model predicted."),
            "levels": ("Connections by level", "The feature level at which each was decided."),
        },
    ),
    "pattern_anomalies": AlgorithmDescription(
        "Pattern anomalies",
        "Reports traffic whose frequent patterns depart from a profile.",
        _ANOMALY_FIGURES,
    ),
    "service_anomalies": AlgorithmDescription(
        "Service anomalies", "Reports a connection that is atypical for its service.", _ANOMALY_FIGURES
    ),
    "packet_anomalies": AlgorithmDescription(
        "Packet anomalies",
        "Reports a connection that departs from the patterns of normal connections or their packets.",
        _ANOMALY_FIGURES,
    ),
    "network_anomalies": AlgorithmDescription(
        "Network anomalies",
        "Reports a connection that the service models of all host groups, combined, find atypical.",
        _ANOMALY_FIGURES,
    ),
    "sequence_anomalies": AlgorithmDescription(
        "Sequence anomalies", "Reports a connection whose first packets are unlikely.", _ANOMALY_FIGURES
    ),
    "curiosity": AlgorithmDescription(
        "Curiosity",
        "Learns the usual kinds of connection, and points out new ones.",
        {
            "agent": ("Agent", "The learning method."),
            "state": ("State", "It reports nothing while it is warming up or unsettled."),
            "connections": ("Connections", "Connections that it observed."),
            "curious": ("Novel connections", "Connections that were unlike those it had learnt."),
            "centres": ("Kinds learnt", "The kinds of connection in its memory."),
            "alerts": ("Novelties reported", "Novelties that it reported."),
            "over_budget": ("Over budget", "Novelties that it omitted to stay within its alert budget."),
            "novelties": ("Latest novelties", "The newest come first."),
        },
    ),
    **{
        label: _describe_detector(label)
        for label in ("brute_force", "beacon", "tunnel", "exfiltration", "lateral_movement")
    },
    "watchlist": _describe_detector("watchlist")._replace(
        figures={"files": ("Lists", "The entries of each file, and the lines that could not be read.")}
    ),
}
PLUGIN_SUMMARY = (
    "A plugin. Its figures come from its own monitor, and a failure resets them to its saved state."
)
