"""The rules that classify a source from its features. docs/detection.md gives the reason for each threshold.

A feature that is not computed yet is NaN, so every comparison with it is false.
"""

import math
from typing import NamedTuple

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.features.evidence import HIGH_FAILURE_RATIO
from cisa.features.levels import SLOW_SECONDS_PER_TARGET
from cisa.records import Array, Row

TOO_EARLY, NORMAL, SUSPICIOUS, UNKNOWN, IP_SCAN, PORT_SCAN, IP_AND_PORT_SCAN = range(7)
NO_SCAN = 0
# Bits of `Opinions.modifiers`.
SLOW = 1
FAST = 2
WITHDRAWN = 4

# Sequential probability ratio test: a benign source's targets answer 80% of the time, a scanner's 20%.
LOG_ODDS_PER_TARGET = math.log(0.8 / 0.2)
DECISION_LOG_ODDS = math.log(99)
MIN_SUSPICIOUS_FAILURES = math.ceil(DECISION_LOG_ODDS / LOG_ODDS_PER_TARGET)
MAX_LOG_ODDS = 20.0
PERMIT_WEIGHT = 0.5

NEAR_TOTAL_FAILURE_RATIO = 0.97
RETRY_ATTEMPTS_PER_TARGET = 3
RETRY_THRESHOLD_FACTOR = 4
LONG_SPAN_SECONDS = 3600
COMBINED_SCAN_THRESHOLD = 10  # hosts, and services, for the class `ip_and_port_scan`
FAST_ATTEMPTS_PER_SECOND = 10
MIN_SCAN_CONFIDENCE = 0.9
MIN_UNCERTAINTY = 0.05
MIN_EXPLAINED_SHARE = 2 / 3  # of the targets in an incident, for its withdrawal

# The fields of `Opinions`.
RULING = np.dtype(
    [
        ("label", "i8"),
        ("confidence", "f4"),
        ("priority", "f4"),
        ("detail", "f4"),  # the label from level 1 alone
        ("modifiers", "u2"),
        ("recompute", "?"),
    ],
    align=True,
)


class Thresholds(NamedTuple):
    failed_targets: int
    unproven_targets: int
    scattered_targets: int


@inline
def _classify_level_1(source: Row, log_odds: float) -> int:
    """Return SUSPICIOUS, NORMAL or TOO_EARLY from the counts of failed and successful targets alone."""
    if log_odds >= DECISION_LOG_ODDS:
        return SUSPICIOUS
    successful_targets = source.accepted_targets + source.permitted_targets
    is_normal = log_odds <= -DECISION_LOG_ODDS or successful_targets > 2 * source.failed_targets
    return NORMAL if is_normal else TOO_EARLY


@inline
def _is_port_scan(source: Row, level: int, thresholds: Thresholds) -> bool:
    if source.failed_ports_on_host >= thresholds.failed_targets:
        return True
    if source.unproven_ports_on_host >= thresholds.unproven_targets:
        return True
    return bool(
        level == 2
        and source.failure_share >= HIGH_FAILURE_RATIO
        and source.failed_targets >= thresholds.failed_targets
        and source.services_per_attempt >= np.float32(thresholds.failed_targets) * source.hosts_per_attempt
    )


@inline
def _is_ip_scan(source: Row, level: int, thresholds: Thresholds) -> bool:
    if source.failed_hosts_in_block >= thresholds.failed_targets:
        return True
    swept_hosts = source.unproven_hosts_in_blocks
    if swept_hosts >= thresholds.unproven_targets and 2 * swept_hosts >= source.distinct_hosts:
        return True
    if source.enumerated_hosts_on_service >= thresholds.scattered_targets:
        return True
    return bool(
        level < 4
        and source.failure_share >= HIGH_FAILURE_RATIO
        and source.failed_targets >= thresholds.scattered_targets
        and source.hosts_per_attempt >= 1 / 2
        and source.hosts_per_attempt >= np.float32(COMBINED_SCAN_THRESHOLD) * source.services_per_attempt
    )


@inline
def _has_scattered_failures(source: Row, thresholds: Thresholds) -> bool:
    """Test for scans whose failed targets are not dense in one host or address block.

    The thresholds exclude blocked devices that retry, and peer-to-peer clients.
    """
    min_failed_targets = thresholds.scattered_targets
    if source.attempts >= RETRY_ATTEMPTS_PER_TARGET * source.targets:
        min_failed_targets *= RETRY_THRESHOLD_FACTOR
    elif source.failed_targets_in_network >= thresholds.failed_targets:
        return True
    elif source.span_seconds >= LONG_SPAN_SECONDS:
        min_failed_targets = min(thresholds.unproven_targets, min_failed_targets)
    repeats_services = 2 * source.failed_services <= source.unexplained_failures
    is_systematic = repeats_services or source.failure_share >= NEAR_TOTAL_FAILURE_RATIO
    return bool(source.unexplained_failures >= min_failed_targets and is_systematic)


@inline
def _classify_scan(source: Row, level: int, thresholds: Thresholds) -> int:
    """Return the scan class of `source`, or NO_SCAN."""
    is_port_scan = _is_port_scan(source, level, thresholds)
    is_ip_scan = _is_ip_scan(source, level, thresholds)
    if (
        level == 4
        and source.failure_share >= HIGH_FAILURE_RATIO
        and _has_scattered_failures(source, thresholds)
    ):
        if min(source.failed_hosts, source.failed_services) >= COMBINED_SCAN_THRESHOLD:
            return IP_AND_PORT_SCAN
        is_ip_scan |= not is_port_scan and source.failed_hosts >= source.failed_services
        is_port_scan |= not is_ip_scan
    is_ip_scan |= source.failed_hosts_on_services >= thresholds.scattered_targets
    if not is_port_scan:
        return IP_SCAN if is_ip_scan else NO_SCAN
    return (
        IP_AND_PORT_SCAN if is_ip_scan or source.port_scanned_hosts >= COMBINED_SCAN_THRESHOLD else PORT_SCAN
    )


@inline
def _compute_confidence(label: int, log_odds: float) -> float:
    if label == TOO_EARLY:
        return 0.5
    scan_probability = 1 / (1 + math.exp(-min(max(log_odds, -MAX_LOG_ODDS), MAX_LOG_ODDS)))
    if label == NORMAL:
        return 1 - scan_probability
    return max(scan_probability, MIN_SCAN_CONFIDENCE) if label >= IP_SCAN else scan_probability


@inline
def _compute_priority(label: int, confidence: float, is_undecided: bool) -> float:
    if label in (SUSPICIOUS, UNKNOWN) or (is_undecided and label < PORT_SCAN):
        return 1.0  # deeper features may escalate it
    if is_undecided:
        return 0.5
    return 0.75 * max(4 * confidence * (1 - confidence), MIN_UNCERTAINTY)


@inline
def _compute_speed_modifier(source: Row) -> int:
    if source.max_rate >= FAST_ATTEMPTS_PER_SECOND:
        return FAST
    return SLOW if source.span_seconds >= SLOW_SECONDS_PER_TARGET * source.targets else 0


@inline
def _classify_source(source: Row, level: int, thresholds: Thresholds, ruling: Row) -> None:
    failure_excess = (
        source.failed_targets - source.accepted_targets - PERMIT_WEIGHT * source.permitted_targets
    )
    log_odds = LOG_ODDS_PER_TARGET * failure_excess
    base_label = _classify_level_1(source, log_odds)
    scan_label = _classify_scan(source, level, thresholds)
    # Successful connections can mask a scan, so `normal` requires the levels that would reveal it.
    is_undecided = level < 4 and (
        source.failed_targets >= thresholds.failed_targets
        or source.targets - source.accepted_targets >= thresholds.unproven_targets
    )
    is_withdrawn = scan_label == NO_SCAN and source.explained_share >= MIN_EXPLAINED_SHARE
    explained_failures = source.failed_targets - source.unexplained_failures

    label = base_label
    if is_withdrawn or explained_failures > 2 * source.unexplained_failures:
        label = NORMAL
        log_odds = min(log_odds, -LOG_ODDS_PER_TARGET)
    elif base_label == NORMAL and is_undecided:
        label = TOO_EARLY
    elif base_label == SUSPICIOUS and level > 1:
        label = UNKNOWN
    if scan_label != NO_SCAN:
        label = scan_label

    confidence = _compute_confidence(label, log_odds)
    ruling.label = label
    ruling.confidence = confidence
    ruling.priority = _compute_priority(label, confidence, is_undecided)
    ruling.modifiers = _compute_speed_modifier(source) if label >= SUSPICIOUS else WITHDRAWN * is_withdrawn
    ruling.detail = base_label


@kernel
def classify_sources(
    sources: Array, levels: Array, previous_details: Array, thresholds: Thresholds, out_rulings: Array
) -> None:
    """Write a `RULING` for each `FEATURE_ROW` of `sources`."""
    for index in range(len(sources)):
        ruling = out_rulings[index]
        _classify_source(sources[index], levels[index], thresholds, ruling)
        # The product matches only a change from NORMAL to SUSPICIOUS, or the reverse.
        ruling.recompute = ruling.detail * previous_details[index] == NORMAL * SUSPICIOUS
