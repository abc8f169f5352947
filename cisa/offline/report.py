"""The result of an offline analysis: for each source, the most severe verdict that it reached."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from cisa.actors.classifiers import ClassifierSet
from cisa.addresses import split_address
from cisa.bus.messages import PRIMARY_INDEX, Verdicts
from cisa.incidents.geoip import GeoIpResolver
from cisa.incidents.incident import Change, Incident
from cisa.incidents.verdicts import (
    RenderedIncident,
    Verdict,
    add_incidents,
    apply_withdrawals,
    build_incident_verdict,
    render_incident,
    render_verdicts,
)
from cisa.offline.incident_archive import IncidentArchive
from cisa.offline.verdict_store import VerdictStore, take_verdicts
from cisa.records import Array

_ADDRESS_WORDS = np.dtype((np.int64, 2))
_ADDRESS_BYTES = np.dtype("S16")


class _AddressSet:
    """The addresses among some subjects, in 16 bytes each. Prefixes are ignored."""

    def __init__(self, subjects: Iterable[str]) -> None:
        addresses = (split_address(subject) for subject in subjects if "/" not in subject)
        self._addresses = np.fromiter(addresses, _ADDRESS_WORDS).view(_ADDRESS_BYTES).reshape(-1)
        self._addresses.sort()

    def match_identities(self, identities: Array) -> Array:
        keys = np.column_stack((identities["hi"], identities["lo"])).view(_ADDRESS_BYTES).reshape(-1)
        is_member: Array = self._addresses.searchsorted(keys, "right") > self._addresses.searchsorted(keys)
        return is_member


def render_offline_incident(incident: Incident) -> RenderedIncident:
    """Render `incident` with the keys that the HTTP API gives it."""
    return {**render_incident(incident), "acknowledged": None}


def _attach_incidents(verdict: Verdict, incidents: Iterable[Incident]) -> Verdict:
    verdict["incidents"] = list(map(render_offline_incident, incidents))
    return verdict


class Report:
    """An accumulator of verdicts and incidents. What exceeds a fixed cache goes to temporary files."""

    def __init__(self, classifiers: ClassifierSet, geoip: GeoIpResolver) -> None:
        self.incidents = IncidentArchive()
        self._classifiers = classifiers
        self._geoip = geoip
        self._verdicts = VerdictStore(classifiers)

    def add_verdicts(self, verdicts: Verdicts) -> None:
        self._verdicts.add_verdicts(verdicts)

    def update_verdicts(self, verdicts: Verdicts) -> None:
        self._verdicts.update_verdicts(verdicts)

    def match_candidates(self, hi: Array, lo: Array) -> Array:
        """Return a mask that includes every address for which `update_verdicts` has an effect."""
        return self._verdicts.match_candidates(hi, lo)

    def add_incident(self, incident: Incident, _change: Change) -> None:
        self.incidents.store_incident(incident)

    def limit_unflagged(self, limit: int) -> dict[str, int]:
        """Drop all but the `limit` most severe sources that are in no incident.

        Return the number of dropped sources by class. Unflagged prefixes and group members are dropped
        without being counted.
        """
        subjects = _AddressSet(self.incidents.iter_sources())
        members = _AddressSet(self.incidents.iter_members())
        retained = VerdictStore(self._classifiers)
        dropped_counts: Counter[int] = Counter()
        for verdicts in self._verdicts.iter_batches():
            identities = verdicts.identities
            is_flagged = self._classifiers.get_flagged_mask(verdicts.opinions)
            is_flagged |= subjects.match_identities(identities)
            is_excluded = is_flagged | members.match_identities(identities) | identities["is_prefix"]
            unflagged_indices = np.flatnonzero(~is_excluded)
            retained_indices = np.append(np.flatnonzero(is_flagged), unflagged_indices[:limit])
            retained.add_verdicts(take_verdicts(verdicts, retained_indices))
            dropped_counts.update(
                verdicts.opinions["label"][unflagged_indices[limit:], PRIMARY_INDEX].tolist()
            )
            limit = max(limit - len(unflagged_indices), 0)
        self._verdicts = retained
        classes = self._classifiers.primary.actor.algorithm.classes
        return {classes[max(label, 1) - 1]: count for label, count in sorted(dropped_counts.items())}

    def iter_verdicts(self, *, include_all: bool) -> Iterator[Verdict]:
        """Yield the verdicts, flagged ones first. An address in a flagged /64 requires `include_all`."""
        self.incidents.reset_listed()
        yield from self._iter_incident_verdicts("target")
        yield from self._iter_incident_verdicts("group")
        for batch in self._verdicts.iter_batches():
            yield from self._iter_source_verdicts(batch, include_all)
        yield from self._iter_incident_verdicts("source")

    def _iter_incident_verdicts(self, kind: str) -> Iterator[Verdict]:
        """Yield a verdict for each subject of `kind` that has incidents but no row of its own."""
        for incidents in self.incidents.iter_unlisted(kind):
            yield _attach_incidents(build_incident_verdict(incidents[0]), incidents)

    def _iter_source_verdicts(self, batch: Verdicts, include_all: bool) -> Iterator[Verdict]:
        verdicts = list(render_verdicts(self._classifiers, batch))
        flags = self._classifiers.get_flagged_mask(batch.opinions).tolist()
        incidents_by_source = self.incidents.list_sources([verdict["source"] for verdict in verdicts])
        for verdict, is_flagged in zip(verdicts, flags, strict=True):
            source = verdict["source"]
            all_incidents = incidents_by_source.pop(source, [])
            incidents = [incident for incident in all_incidents if incident.withdrawn is None]
            if not incidents and (source.endswith("/64") or (is_flagged and not include_all)):
                continue
            algorithms = {incident.finding.algorithm for incident in incidents}
            withdrawn = [
                incident for incident in all_incidents if incident.finding.algorithm not in algorithms
            ]
            corrected = apply_withdrawals(verdict, withdrawn) if withdrawn else verdict
            combined = self._geoip.annotate_verdict(add_incidents(self._classifiers, corrected, incidents))
            yield _attach_incidents(combined, incidents)
