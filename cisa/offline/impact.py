"""The effect of a model on labelled traffic: its incident rate, and the benign hosts it flags."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cisa.addresses import format_address, split_address
from cisa.incidents.incident import Incident
from cisa.records import DAY, SECOND, Array, Records

MAX_LISTED_HOSTS = 20


@dataclass(frozen=True)
class AlertLoad:
    """The unsuppressed incidents of some algorithms. The field names are JSON keys."""

    incidents: int
    incidents_per_day: float
    sources_flagged: int
    attackers_found: int
    benign_hosts_flagged: int
    benign_examples: list[str]


@dataclass(frozen=True)
class Impact:
    """The incidents of an analysis with a model. The field names are JSON keys."""

    days: float  # from the first connection to the last
    attackers: int  # hosts that initiated a connection with an attack label
    benign_hosts: int  # hosts that initiated labelled connections, all of them normal
    model: AlertLoad
    other_algorithms: AlertLoad
    combined: AlertLoad


def _get_sources(connections: Records, mask: Array) -> set[str]:
    addresses = np.unique(np.column_stack((connections["src_hi"][mask], connections["src_lo"][mask])), axis=0)
    return {format_address(hi, lo) for hi, lo in addresses.tolist()}


def _iter_flagged_sources(incident: Incident) -> Iterator[str]:
    """Yield the addresses or /64 prefixes that `incident` flags. A target is a victim."""
    finding = incident.finding
    if finding.kind == "source":
        yield finding.subject
    elif finding.kind == "group":
        yield from finding.members


def _select_flagged_hosts(hosts: set[str], subjects: set[str]) -> list[str]:
    return sorted(
        host
        for host in hosts
        if host in subjects or (":" in host and f"{format_address(split_address(host)[0], 0)}/64" in subjects)
    )


def measure_impact(
    incidents: Iterable[Incident], model_name: str, connections: Records, is_normal: Array, is_attack: Array
) -> Impact:
    """Summarise `incidents`, of which the algorithm `model_name` is the model's.

    `is_normal` and `is_attack` are masks of `connections`, and both are false for an unlabelled one.
    """
    days = max(int(np.ptp(connections["time"])), SECOND) / DAY
    attackers = _get_sources(connections, is_attack)
    benign_hosts = _get_sources(connections, is_normal) - attackers
    alerting = [incident for incident in incidents if not incident.suppressed]

    def compute_load(selected: list[Incident]) -> AlertLoad:
        subjects = {subject for incident in selected for subject in _iter_flagged_sources(incident)}
        flagged_hosts = _select_flagged_hosts(benign_hosts, subjects)
        return AlertLoad(
            incidents=len(selected),
            incidents_per_day=len(selected) / days,
            sources_flagged=len(subjects),
            attackers_found=len(_select_flagged_hosts(attackers, subjects)),
            benign_hosts_flagged=len(flagged_hosts),
            benign_examples=flagged_hosts[:MAX_LISTED_HOSTS],
        )

    return Impact(
        days=days,
        attackers=len(attackers),
        benign_hosts=len(benign_hosts),
        model=compute_load([incident for incident in alerting if incident.finding.algorithm == model_name]),
        other_algorithms=compute_load(
            [incident for incident in alerting if incident.finding.algorithm != model_name]
        ),
        combined=compute_load(alerting),
    )
