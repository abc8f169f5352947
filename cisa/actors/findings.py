"""Decodes rows of the source table into features, opinions and findings."""

import math
from collections.abc import Iterator
from itertools import islice, starmap
from typing import Any, NamedTuple

from cisa.actors.classifiers import ClassifierEntry, ClassifierSet
from cisa.actors.scan_reasons import format_scan_reason, format_withdrawal_reason
from cisa.addresses import format_address, format_target, get_protocol_name
from cisa.algorithms.contract import Opinion
from cisa.bus.messages import Evidence, Finding
from cisa.features.scope import WITHDRAW, Scope
from cisa.records import RESOLUTION_PROTOCOL, SCTP, SECOND, TCP, UDP

_FLOAT32_PRECISION_BITS = 23


def format_subject(hi: int, lo: int, is_prefix: bool) -> str:
    return format_address(hi, lo) + ("/64" if is_prefix else "")


def decode_features(classifiers: ClassifierSet, values: list[float]) -> dict[str, float]:
    """Name the values of one source, omitting the features that were not computed."""
    return {
        name: int(value) if value.is_integer() else round(value, 6)
        for name, value in zip(classifiers.catalogue.names, values, strict=True)
        if math.isfinite(value)
    }


def decode_opinions(
    classifiers: ClassifierSet, rows: list[tuple[Any, ...]]
) -> Iterator[tuple[ClassifierEntry, Opinion]]:
    """Yield the opinion of each classifier that has one. `rows` has an `OPINION` per classifier."""
    for entry, row in zip(classifiers.entries, rows, strict=True):
        label, level, modifier_bits, confidence, _priority, detail = row
        algorithm = entry.actor.algorithm
        if 0 < label <= len(algorithm.classes):  # a reload may have changed its classes
            modifiers = tuple(
                name for bit, name in enumerate(algorithm.modifiers) if modifier_bits >> bit & 1
            )
            yield entry, Opinion(algorithm.classes[label - 1], round(confidence, 4), level, modifiers, detail)


def compute_start_time(first_seen: int, last_seen: int, span_seconds: float) -> int:
    """Return the time at which a source's window starts.

    `span_seconds` is a float32. Within its rounding error the result is exactly `first_seen`, so that the
    incident's id does not depend on when the source was classified.
    """
    span = round(span_seconds * SECOND)
    max_error = 1 + (span >> _FLOAT32_PRECISION_BITS)
    return first_seen if last_seen - span <= first_seen + max_error else last_seen - span


class _SourceEvidence(NamedTuple):
    """One source's part of an `Evidence` message, as Python values."""

    identity: tuple[Any, ...]
    features: list[float]
    opinions: list[tuple[Any, ...]]
    example: tuple[Any, ...]
    scope: tuple[Any, ...]
    answered: list[tuple[int, int, int, int]]
    hosts: bytes
    services: bytes


def build_findings(classifiers: ClassifierSet, evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding per alerting opinion or withdrawal."""
    verdicts = evidence.verdicts
    is_used = evidence.answered["tries"] > 0
    columns = (evidence.answered[name][is_used].tolist() for name in ("dst_hi", "dst_lo", "proto", "port"))
    targets = zip(*columns, strict=True)
    answered = [list(islice(targets, count)) for count in is_used.sum(axis=1).tolist()]
    for source in map(
        _SourceEvidence,
        verdicts.identities.tolist(),
        verdicts.features.tolist(),
        verdicts.opinions.tolist(),
        evidence.examples.tolist(),
        evidence.scopes.tolist(),
        answered,
        evidence.hosts,
        evidence.services,
        strict=True,
    ):
        yield from _build_source_findings(classifiers, source)


def _build_source_findings(classifiers: ClassifierSet, source: _SourceEvidence) -> Iterator[Finding]:
    hi, lo, first_seen, last_seen, _, is_prefix, _ = source.identity
    features = decode_features(classifiers, source.features)
    dst_hi, dst_lo, last_unproven, attempt_count, _, _, port, proto, *_, src_port = source.example
    scope = Scope(*source.scope)
    has_example = attempt_count > 0
    for entry, opinion in decode_opinions(classifiers, source.opinions):
        has_scope = entry is classifiers.primary and scope.targets > 0
        is_withdrawal = has_scope and scope.action == WITHDRAW
        if is_withdrawal:
            reason = format_withdrawal_reason(scope)
        elif opinion.label not in entry.actor.algorithm.alerts:
            continue
        else:
            reason = (
                format_scan_reason(scope, features)
                if has_scope
                else entry.actor.explain_opinion(features, opinion)
            )
        yield Finding(
            subject=format_subject(hi, lo, is_prefix),
            algorithm=entry.actor.name,
            label=opinion.label,
            reason=reason,
            withdrawn=is_withdrawal,
            confidence=opinion.confidence,
            level=opinion.level,
            modifiers=opinion.modifiers,
            first_seen=compute_start_time(first_seen, last_seen, features.get("span_seconds", 0)),
            # A scanner's later, harmless traffic does not keep its incident open.
            last_seen=last_unproven if has_example and entry is classifiers.primary else last_seen,
            features=features,
            answered=tuple(starmap(format_target, source.answered)),
            reached=features.get("accepted_targets", 0) + features.get("permitted_targets", 0) > 0,
            dest_ip=format_address(dst_hi, dst_lo) if has_example else None,
            dest_port=port if proto in (TCP, UDP, SCTP) else None,
            proto=get_protocol_name(proto) if has_example and proto != RESOLUTION_PROTOCOL else None,
            src_port=None if is_prefix else src_port or None,
            hosts=source.hosts,
            services=source.services,
        )
