"""Aggregation of findings into incidents: one per attack, regardless of its duration or finding count."""

import ipaddress
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from cisa.actors.publisher import InputBacklogs
from cisa.addresses import Network
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.bus.local import Bus
from cisa.bus.messages import Finding, InputClocks, Message, Severity
from cisa.config import Config, parse_networks
from cisa.incidents.feedback.classifier import FeedbackClassifier
from cisa.incidents.geoip import GeoIpResolver
from cisa.incidents.incident import (
    COMBINED_SCAN,
    SEVERITIES,
    Change,
    Incident,
    compute_incident_id,
    get_identity,
    get_subject_key,
    is_within_window,
)
from cisa.incidents.progression import ProgressionIndex
from cisa.incidents.restore_hold import RestoreHold
from cisa.incidents.store import IncidentStore
from cisa.incidents.suppression import Suppressions
from cisa.records import HOUR, SECOND

MAX_INCIDENTS_PER_SUBJECT = 256
MAX_ANSWERED_TARGETS = 50
MAX_RELATED_INCIDENTS = 10
MAX_SPILLED_PER_SWEEP = 2000  # bounds the changes that one sweep queues on the bus
SWEEPS_PER_IDLE_TIMEOUT = 100  # a sweep visits every cached incident, so it does not run on every tick
ANY_CLASS = "normal"  # the label of a withdrawal that matches every class
_MIN_TIME = -(1 << 62)


class IncidentChanged(Message, frozen=True):
    incident: Incident
    change: Change


def subscribe_to_incidents(bus: Bus, handler: Callable[[Incident, Change], None]) -> None:
    bus.subscribe(IncidentChanged, lambda message: handler(message.incident, message.change))


@dataclass(frozen=True)
class IncidentSettings:
    home_networks: Sequence[Network]
    window: int  # microseconds
    idle_timeout: int  # microseconds without evidence after which an incident closes
    geoip: GeoIpResolver
    suppressions: Suppressions

    @classmethod
    def from_config(cls, config: Config) -> IncidentSettings:
        return cls(
            home_networks=parse_networks(config.home_networks),
            window=int(config.window_hours * HOUR),
            idle_timeout=int(config.incidents.quiet_minutes * 60 * SECOND),
            geoip=GeoIpResolver(config.origin),
            suppressions=Suppressions(config.suppress),
        )


def _is_weaker(new: Finding, old: Finding) -> bool:
    if new.label != old.label:
        return old.label == COMBINED_SCAN
    if new.severity and old.severity and new.severity != old.severity:
        return SEVERITIES.index(new.severity) < SEVERITIES.index(old.severity)
    return (new.level, new.features.get("attempts", 0)) < (old.level, old.features.get("attempts", 0))


def _merge_findings(old: Finding, new: Finding) -> Finding:
    """Keep the earliest start, most severe class and highest counts, even after they leave the window."""
    return replace(
        old if _is_weaker(new, old) else new,
        first_seen=min(old.first_seen, new.first_seen),
        last_seen=max(old.last_seen, new.last_seen),
        answered=tuple(dict.fromkeys(old.answered + new.answered))[:MAX_ANSWERED_TARGETS],
        reached=old.reached or new.reached,
        hosts=HOSTS.merge_sets(old.hosts, new.hosts),
        services=SERVICES.merge_sets(old.services, new.services),
    )


def _get_max_severity(*severities: Severity) -> Severity:
    return max(severities, key=SEVERITIES.index)


def _add_related(incident: Incident, incident_ids: Iterable[str]) -> Incident:
    related = dict.fromkeys((*incident.related, *incident_ids))
    related.pop(incident.id, None)
    return replace(incident, related=tuple(related)[:MAX_RELATED_INCIDENTS])


class IncidentTracker:
    """The set of incidents that findings can continue.

    An incident can reopen for one window after its last evidence, so a slow scan with pauses is one incident.
    Closed incidents stay in the store, so input that is read again continues them without duplicates.
    """

    def __init__(
        self,
        bus: Bus,
        settings: IncidentSettings,
        overflow_path: Path | None = None,
        is_acknowledged: Callable[[str], bool] = lambda _incident_id: False,
        feedback: FeedbackClassifier | None = None,
    ) -> None:
        """Subscribe to `Finding` and `InputClocks`. Changes are published as `IncidentChanged`.

        A closed incident for whose id `is_acknowledged` returns true escalates when it reopens.
        """
        self._is_acknowledged = is_acknowledged
        self._feedback = feedback
        self.settings = settings
        self.store = IncidentStore(overflow_path, self._discard_incident)
        self.open_counts: dict[str, int] = dict.fromkeys(SEVERITIES, 0)  # without suppressed incidents
        self.evicted_count = 0  # open incidents that were closed for lack of capacity
        self._bus = bus
        self._silences = Suppressions()
        self._window = settings.window  # a reload cannot change it
        self._progressions = ProgressionIndex(self._window)
        self._clocks: list[int] = []  # sorted
        self._backlogs: tuple[tuple[int, int], ...] = ()
        self._restore_hold = RestoreHold(settings.idle_timeout)
        self._last_sweep_periods: list[int] = []
        bus.subscribe(Finding, self.record_finding)
        bus.subscribe(InputBacklogs, self._record_backlogs)
        bus.subscribe(InputClocks, lambda message: self.expire_incidents(message.clocks))

    def __iter__(self) -> Iterator[Incident]:
        """Iterate over the current incidents that are cached in memory."""
        return filter(self._is_current, self.store.iter_cached())

    def find_by_subject(self, subject: str, algorithms: Iterable[str]) -> list[Incident]:
        """Return the current incidents that `algorithms` reported for the source `subject`."""
        names = set(algorithms)
        latest_by_identity = {
            get_identity(incident.finding): incident
            for incident in self.store.get_incidents(subject)
            if incident.finding.kind == "source" and incident.finding.algorithm in names
        }
        return list(filter(self._is_current, latest_by_identity.values()))

    def apply_settings(self, settings: IncidentSettings) -> None:
        """Replace the settings, and apply their suppressions to the cached open incidents immediately.

        A spilled incident is evaluated at its next finding.
        """
        self.settings = settings
        for subject_key in dict.fromkeys(get_subject_key(incident.finding) for incident in self):
            incidents = self.store.get_incidents(subject_key)
            for index, incident in enumerate(incidents):
                reason = self._find_suppression(incident.finding)
                if incident.is_open and reason != incident.suppressed:
                    incidents[index] = self._update_incident(incident, incident)
            self.store.set_incidents(subject_key, incidents)

    def apply_silences(self, silences: Suppressions) -> None:
        """Replace the silences. An incident follows at its next finding or `reevaluate_suppression`."""
        self._silences = silences

    def reevaluate_suppression(self, stored_incidents: Iterable[Incident]) -> None:
        """Apply the current rules to `stored_incidents`, or to their later versions in the store."""
        for stored in stored_incidents:
            subject_key = get_subject_key(stored.finding)
            incidents = self.store.get_incidents(subject_key)
            for index, incident in enumerate(incidents):
                if incident.id == stored.id:
                    incidents[index] = self._update_suppression(incident)
                    self.store.set_incidents(subject_key, incidents)
                    break
            else:
                self._update_suppression(replace(stored, is_open=False))

    def _update_suppression(self, incident: Incident) -> Incident:
        """Publish any change of `suppressed`. Only an open incident alerts when its suppression ends."""
        if incident.is_open:
            return self._update_incident(incident, incident)
        reason = self._find_suppression(incident.finding)
        updated = replace(
            incident,
            suppressed=reason,
            alerted_before_suppression=incident.has_alerted,
            alerts_on_reopening=not reason and not incident.has_alerted,
        )
        return self._publish_change(incident, updated, "updated")

    def restore_incidents(self, stored_incidents: Iterable[Incident], last_change_time: float = 0.0) -> None:
        """Add stored incidents, oldest first, so that replayed input continues them without duplicates.

        `last_change_time` is the wall time at which the last of them was stored.
        """
        self._restore_hold = RestoreHold(self.settings.idle_timeout, last_change_time)
        for incident in stored_incidents:
            subject_key = get_subject_key(incident.finding)
            incidents = self.store.get_incidents(subject_key)
            if all(other.id != incident.id for other in incidents):
                self._count_open(incident, 1)
                self._progressions.record_targets(incident)
                self._store_incidents(subject_key, [*incidents, incident])

    def record_finding(self, finding: Finding) -> None:
        """Merge `finding` into the incident that it continues, open a new incident, or withdraw one."""
        self._restore_hold.record_evidence(finding.last_seen)
        subject_key = get_subject_key(finding)
        incidents = self.store.get_incidents(subject_key)
        if finding.withdrawn:
            self._withdraw_incidents(finding, incidents)
        elif previous := self._pop_continued_incident(finding, incidents):
            incidents.append(self._continue_incident(previous, finding, incidents))
        elif not self._is_covered_by_prefix(finding):
            self._open_incident(finding, incidents)
        if incidents:
            self._store_incidents(subject_key, incidents)

    def expire_incidents(self, clocks: Iterable[int]) -> None:
        """Close the incidents that have had no evidence for the idle timeout."""
        idle_timeout = self.settings.idle_timeout
        self._clocks = sorted(clocks)
        sweep_periods = [clock * SWEEPS_PER_IDLE_TIMEOUT // max(idle_timeout, 1) for clock in self._clocks]
        if sweep_periods == self._last_sweep_periods:
            return
        cached_keys = [
            get_subject_key(incident.finding) for incident in filter(self._is_idle, self.store.iter_cached())
        ]
        spilled_keys = self._find_idle_spilled_keys()
        if len(spilled_keys) < MAX_SPILLED_PER_SWEEP:  # otherwise the next tick continues this sweep
            self._last_sweep_periods = sweep_periods
        for subject_key in dict.fromkeys(cached_keys + spilled_keys):
            incidents = [
                self._close_incident(incident) if self._is_idle(incident) else incident
                for incident in self.store.get_incidents(subject_key)
            ]
            if incidents:
                self.store.set_incidents(subject_key, incidents)

    def _record_backlogs(self, backlogs: InputBacklogs) -> None:
        self._backlogs = backlogs.ranges

    def expire_all_incidents(self, clocks: Sequence[int]) -> None:
        """Like `expire_incidents`, without its limit on the work of one call."""
        self._last_sweep_periods = []
        while clocks and not self._last_sweep_periods:
            self.expire_incidents(clocks)
            self._bus.deliver_messages()

    def _compute_idle_time(self, incident: Incident) -> int:
        """Return the age of the last evidence.

        Input clocks may disagree, so each incident ages by the earliest clock that is at most one idle
        timeout behind its last evidence.
        """
        last_seen = incident.finding.last_seen
        min_clock = last_seen - self.settings.idle_timeout
        return next((clock for clock in self._clocks if clock >= min_clock), last_seen) - last_seen

    def _find_idle_spilled_keys(self) -> list[str]:
        """Query the ranges of `last_seen` in which `_is_idle` holds."""
        subject_keys: list[str] = []
        start = _MIN_TIME
        for clock in self._clocks:
            limit = MAX_SPILLED_PER_SWEEP - len(subject_keys)
            subject_keys += self.store.find_spilled_open(start, clock - self.settings.idle_timeout, limit)
            start = clock + self.settings.idle_timeout
        return subject_keys

    def _is_idle(self, incident: Incident) -> bool:
        if not incident.is_open or self._compute_idle_time(incident) <= self.settings.idle_timeout:
            return False
        # Evidence that is newer than its own input's last tick must not age by a later clock instead.
        last_seen = incident.finding.last_seen
        is_in_backlog = any(start < last_seen <= end for start, end in self._backlogs)
        return not (is_in_backlog or self._restore_hold.is_held(last_seen))

    def _is_current(self, incident: Incident) -> bool:
        """Return whether `incident` describes its subject. A source's purge may lag by up to one window."""
        if incident.withdrawn is not None:
            return False
        return incident.is_open or self._compute_idle_time(incident) <= 2 * self._window

    def _pop_continued_incident(self, finding: Finding, incidents: list[Incident]) -> Incident | None:
        """Remove and return the incident that `finding` continues. Close the others of its identity."""
        identity = get_identity(finding)
        continued_index = None
        for index in reversed(range(len(incidents))):
            incident = incidents[index]
            if get_identity(incident.finding) != identity:
                continue
            if continued_index is None and is_within_window(incident.finding, finding, self._window):
                continued_index = index
            else:
                incidents[index] = self._close_incident(incident)
        return None if continued_index is None else incidents.pop(continued_index)

    def _open_incident(self, finding: Finding, incidents: list[Incident]) -> None:
        """Append a new incident to the subject's `incidents`, and link it with the concurrent ones."""
        incident = Incident(compute_incident_id(finding), self._compute_severity(finding), finding)
        linked_indices = [
            index
            for index, other in enumerate(incidents)
            if other.withdrawn is None and is_within_window(other.finding, finding, self._window)
        ][-MAX_RELATED_INCIDENTS:]
        incident = self._annotate_incident(self._apply_progression(incident, incidents))
        incident = self._apply_feedback(incident)
        incident = _add_related(incident, (incidents[index].id for index in linked_indices))
        incidents.append(self._publish_change(None, incident, "opened"))
        for index in linked_indices:
            other = incidents[index]
            linked = _add_related(other, [incident.id])
            if other.is_open:  # an earlier stage can be detected after a later one
                incidents[index] = self._update_incident(other, self._apply_progression(linked, incidents))
            else:
                incidents[index] = self._publish_change(other, linked, "updated")

    def _continue_incident(self, previous: Incident, finding: Finding, others: list[Incident]) -> Incident:
        has_new_evidence = finding.last_seen > previous.finding.last_seen
        if previous.withdrawn is None:
            merged = _merge_findings(previous.finding, finding)
            detected = previous.without_feedback()
            severity = _get_max_severity(detected.severity, self._compute_severity(merged))
            is_open = previous.is_open or has_new_evidence
            incident = replace(detected, finding=merged, severity=severity, is_open=is_open)
        elif has_new_evidence:
            incident = Incident(previous.id, self._compute_severity(finding), finding)
        else:
            return previous  # the retracted evidence was read again
        return self._update_incident(previous, self._apply_progression(incident, others))

    def _withdraw_incidents(self, withdrawal: Finding, incidents: list[Incident]) -> None:
        """Withdraw the matching `incidents` in place, and unlink the others from them."""
        identity = get_identity(withdrawal)
        compared_length = len(identity) - (withdrawal.label == ANY_CLASS)
        withdrawn_ids = set()
        for index, incident in enumerate(incidents):
            finding = incident.finding
            is_match = get_identity(finding)[:compared_length] == identity[:compared_length]
            # A withdrawal that is read again must not retract a later attack.
            is_in_scope = withdrawal.last_seen >= finding.first_seen and is_within_window(
                finding, withdrawal, self._window
            )
            if is_match and is_in_scope and incident.withdrawn is None:
                withdrawn = replace(
                    incident, is_open=False, withdrawn=withdrawal.reason, revision=incident.revision + 1
                )
                incidents[index] = self._publish_change(incident, withdrawn, "withdrawn")
                withdrawn_ids.add(incident.id)
        for index, incident in enumerate(incidents):
            if incident.withdrawn is None and not withdrawn_ids.isdisjoint(incident.related):
                related = tuple(other_id for other_id in incident.related if other_id not in withdrawn_ids)
                unlinked = replace(incident, related=related, progression=None)
                incidents[index] = self._update_incident(
                    incident, self._apply_progression(unlinked, incidents)
                )

    def _apply_progression(self, incident: Incident, others: list[Incident]) -> Incident:
        finding = incident.finding
        if not others and not self._progressions.has_target(finding.subject):
            return incident
        is_inside = self.is_inside(finding.subject)
        progression = self._progressions.find_progression(incident, others, is_inside=is_inside)
        if progression is None:
            return incident
        incident = incident.without_feedback()
        raised_severity = progression.raise_severity(self._compute_severity(finding))
        return replace(
            _add_related(incident, (step.incident_id for step in progression.steps)),
            severity=_get_max_severity(incident.severity, raised_severity),
            progression=progression.format_sentence(),
        )

    def _update_incident(self, old: Incident, new: Incident) -> Incident:
        new = self._annotate_incident(new).without_feedback()
        # An open incident that has escalated gets no new adjustment, so its severity cannot oscillate.
        if old.feedback or old.revision == 1 or (new.is_open and not old.is_open):
            new = self._apply_feedback(new)
        if new.suppressed and not old.suppressed:
            new = replace(new, alerted_before_suppression=old.has_alerted, alerts_on_reopening=False)
        is_unsuppressed = old.suppressed and not new.suppressed
        needs_review = (
            new.is_open and not old.is_open and (old.alerts_on_reopening or self._is_acknowledged(new.id))
        )
        if new.rank > old.rank or is_unsuppressed or needs_review or old.withdrawn is not None:
            return self._publish_change(
                old, replace(new, revision=old.revision + 1, alerts_on_reopening=False), "escalated"
            )
        return self._publish_change(old, new, "updated")

    def _apply_feedback(self, incident: Incident) -> Incident:
        if self._feedback is None or not self._feedback.examples:
            return incident
        return self._feedback.adjust_severity(incident, is_inside=self.is_inside(incident.finding.subject))

    def _annotate_incident(self, incident: Incident) -> Incident:
        return replace(
            incident,
            origin=self.settings.geoip.resolve_finding(incident.finding),
            suppressed=self._find_suppression(incident.finding),
        )

    def _find_suppression(self, finding: Finding) -> str | None:
        return self.settings.suppressions.find_reason(finding) or self._silences.find_reason(finding)

    def _close_incident(self, incident: Incident) -> Incident:
        if not incident.is_open:
            return incident
        return self._publish_change(incident, replace(incident, is_open=False), "closed")

    def _discard_incident(self, incident: Incident) -> None:
        self.evicted_count += incident.is_open
        self._close_incident(incident)

    def _publish_change(self, old: Incident | None, new: Incident, change: Change) -> Incident:
        """Publish and return `new`, unless it equals `old`."""
        if new == old:
            return old
        if old:
            self._count_open(old, -1)
        self._count_open(new, 1)
        self._progressions.record_targets(new)
        self._bus.publish(IncidentChanged(new, change))
        return new

    def _count_open(self, incident: Incident, increment: int) -> None:
        if incident.is_open and not incident.suppressed:
            self.open_counts[incident.severity] += increment

    def _store_incidents(self, subject_key: str, incidents: list[Incident]) -> None:
        if len(incidents) > MAX_INCIDENTS_PER_SUBJECT:
            evicted = min(
                incidents, key=lambda incident: (incident.is_open, incident.is_open and incident.rank)
            )
            incidents.remove(evicted)
            self._discard_incident(evicted)
        self.store.set_incidents(subject_key, incidents)

    def _is_covered_by_prefix(self, finding: Finding) -> bool:
        """Return whether `finding` is about an IPv6 source whose /64 has an open incident of its class."""
        if finding.kind != "source" or ":" not in finding.subject:
            return False
        address = finding.subject.partition("/")[0]
        prefix = str(ipaddress.ip_network(f"{address}/64", strict=False))
        identity = get_identity(replace(finding, subject=prefix))
        return prefix != finding.subject and any(
            incident.is_open and get_identity(incident.finding) == identity
            for incident in self.store.get_incidents(prefix)
        )

    def is_inside(self, subject: str) -> bool:
        address = ipaddress.ip_address(subject.partition("/")[0])
        return any(address in network for network in self.settings.home_networks)

    def _compute_severity(self, finding: Finding) -> Severity:
        if finding.severity:
            return finding.severity
        if finding.kind == "target" or self.is_inside(
            finding.members[0] if finding.members else finding.subject
        ):
            return "high"
        return "medium" if finding.reached else "low"
