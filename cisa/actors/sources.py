"""The source actors: one per address, all updated in batches.

A source stores its connections, requests features, sends each classifier an update, and receives an opinion
and a priority. It also requests its own purges, and is removed when its window is empty.
"""

from collections.abc import Callable

import numpy as np

from cisa.actors import source_rows
from cisa.actors.classifiers import ClassifierEntry, ClassifierSet, build_classifier_entry
from cisa.actors.source_rows import (
    DEEP_LEVEL_BITS,
    FIRST_CLASSIFIER_SHIFT,
    LEVEL_1_BIT,
    NEW_SOURCE_PRIORITY,
    PURGE_BIT,
)
from cisa.actors.source_table import SourceTable
from cisa.actors.verdict_history import VerdictHistory
from cisa.algorithms.rule_kernels import WITHDRAWN
from cisa.algorithms.rules import get_incident_actions
from cisa.bus.local import Bus
from cisa.bus.messages import (
    DEEP_LEVELS,
    LEVELS,
    OPINION,
    PRIMARY_INDEX,
    PURGE,
    Attention,
    ClassificationResult,
    Connections,
    EvidenceRequest,
    Features,
    FeaturesInvalidated,
    FinalVerdicts,
    PriorityUpdate,
    PurgeResult,
    Request,
    SourcesRemoved,
    Tick,
    Update,
)
from cisa.features.catalogue import BUILT_IN_FEATURES, view_as_rows
from cisa.features.scope import WITHDRAW
from cisa.records import SECOND, Array, take_rows

PURGE_SLACK_DIVISOR = 48  # a source requests a purge when its window is too long by 1 / this
MAX_SOURCES_PER_MESSAGE = 1 << 15
MAX_RECORDS_PER_MESSAGE = 1 << 15  # each reserves a slot, so this bounds the gaps between used slots
# An update copies about 200 bytes per source, and a reload changes every source at once.
MAX_SOURCES_IN_FLIGHT = 1 << 16  # per classifier
MAX_INCIDENT_UPDATES_PER_TICK = 8192  # so that a storm of scanners cannot stall the scheduler
BOOST_PRIORITY = 0.9  # above every load-shedding threshold, but below the priority of a likely scanner
BOOST_DURATION = 600 * SECOND

_OPINION_BYTES = f"V{OPINION.itemsize}"  # numpy copies raw bytes faster than fields


def _get_classifier_bit(classifier_index: int) -> int:
    return 1 << (FIRST_CLASSIFIER_SHIFT + classifier_index)


class SourceActors:
    """The message handlers of all sources. Their state is in `table`."""

    def __init__(
        self, bus: Bus, classifiers: ClassifierSet, capacity: int, window: int, history: VerdictHistory | None
    ) -> None:
        self.table = SourceTable(capacity, len(classifiers.catalogue.names), len(classifiers.entries), window)
        self.refreshes_busy_sources = True  # whether a tick also refreshes sources that have new data
        # Maps the `hi` and `lo` columns of removed sources to the mask of those to publish. None selects all.
        self.final_verdict_filter: Callable[[Array, Array], Array] | None = None
        self.min_deep_unproven = 0  # a source gets its first deep features at this many unproven targets
        self._bus = bus
        self._classifiers = classifiers
        self._window = window
        self._history = history
        self._rows = self.table.rows
        self._pending_updates: list[list[Array]] = [[] for _ in classifiers.entries]  # slots, by classifier
        self._last_updated_slot = -1
        self._in_flight_counts = [0] * len(classifiers.entries)  # sources in unanswered updates
        self._boost_deadlines = np.zeros(0, np.int64)  # by slot; allocated by the first `Attention`
        bus.subscribe(Attention, self._handle_attention)
        bus.subscribe(Connections, self._handle_connections)
        bus.subscribe(Tick, self._handle_tick)
        bus.subscribe(Features, self._handle_features)
        bus.subscribe(PurgeResult, self._handle_purge_result)
        bus.subscribe(FeaturesInvalidated, lambda message: self.refresh_features(message.slots))
        bus.subscribe(ClassificationResult, self._handle_classification_result)

    def send_updates(self, *, optional: bool = True) -> bool:
        """Send each classifier the sources that changed. Return whether any update was sent.

        This is a separate step so that one update carries every level. With `optional` false, the updates
        of optional algorithms stay pending. So do those beyond `MAX_SOURCES_IN_FLIGHT`.
        """
        has_sent = False
        for classifier_index, entry in enumerate(self._classifiers.entries):
            if not self._pending_updates[classifier_index]:
                continue
            slots = np.concatenate(self._pending_updates[classifier_index])
            is_enabled = optional or not entry.actor.algorithm.optional
            while (
                is_enabled and len(slots) and self._in_flight_counts[classifier_index] < MAX_SOURCES_IN_FLIGHT
            ):
                has_sent |= self._send_update(classifier_index, slots[:MAX_SOURCES_PER_MESSAGE])
                slots = slots[MAX_SOURCES_PER_MESSAGE:]
            if len(slots) > len(self._rows):
                slots = self._deduplicate_slots(slots)  # bounds the backlog
            self._pending_updates[classifier_index] = [slots] if len(slots) else []
        return has_sent

    def refresh_features(self, slots: Array) -> None:
        """Request level 1 again for those of `slots` that are occupied and have enough attempts."""
        slots = slots[self._rows["attempts"][slots] >= self._classifiers.min_attempts]
        slots = slots[self._rows["serial"][slots] > 0]
        self._rows["pending_mask"][slots] |= LEVEL_1_BIT
        self._send_requests(slots, 1)

    def reclassify_sources(self) -> None:
        """Read the classifiers' declarations again, and refresh every source that has features."""
        classifiers = self._classifiers
        classifiers.entries[:] = [
            build_classifier_entry(entry.actor, classifiers.catalogue) for entry in classifiers.entries
        ]
        self.refresh_features(np.flatnonzero(self.table.used_rows["level"]))

    def select_final_slots(self, slots: Array) -> Array:
        """Return those of `slots` that pass `final_verdict_filter`."""
        if self.final_verdict_filter is None:
            return slots
        selected_slots: Array = slots[
            self.final_verdict_filter(self._rows["hi"][slots], self._rows["lo"][slots])
        ]
        return selected_slots

    def remove_all_sources(self) -> None:
        self._remove_sources(np.flatnonzero(self.table.used_rows["serial"]), is_eviction=False)

    def _deduplicate_slots(self, slots: Array) -> Array:
        """Return the distinct `slots`, in ascending order from `slots[0]` with wrap-around, for fairness."""
        is_present = np.zeros(len(self._rows), np.bool_)
        is_present[slots] = True
        distinct_slots = np.flatnonzero(is_present)
        return np.roll(distinct_slots, -distinct_slots.searchsorted(slots[0]))

    def _handle_connections(self, message: Connections) -> None:
        records = message.records
        while len(records):
            record_count = min(self.table.get_record_limit(), MAX_RECORDS_PER_MESSAGE)
            if not record_count:
                self._remove_sources(self.table.select_eviction_slots(), is_eviction=True)
                continue
            store, ready_slots = self.table.assign_records(
                records[:record_count], message.arrival_time, self._classifiers.min_attempts
            )
            self._bus.publish(store)
            self._send_requests(ready_slots, 1)
            records = records[record_count:]

    def _handle_tick(self, tick: Tick) -> None:
        self.table.input_clocks[tick.input_id] = tick.now
        cutoff = tick.now - self._window
        expired_slots, ready_slots = np.empty((2, len(self.table.used_rows)), np.int64)
        expired_count, ready_count = source_rows.scan_sources(
            self.table.used_rows,
            tick.input_id,
            cutoff,
            self._window // PURGE_SLACK_DIVISOR,
            self.refreshes_busy_sources,
            expired_slots,
            ready_slots,
        )
        self._remove_sources(expired_slots[:expired_count], is_eviction=False)
        ready_slots = ready_slots[:ready_count]
        self._send_requests(ready_slots, *LEVELS)
        self._send_requests(ready_slots, PURGE, cutoff=cutoff)

        # A source with deep features in flight updates its incident after it is classified on them.
        # Resetting `reported_attempts` forces that update.
        unreported_slots = ready_slots[self._rows["needs_incident_update"][ready_slots]]
        if not tick.final:
            unreported_slots = self._select_incident_updates(unreported_slots)
        is_in_flight = self._has_deep_request_in_flight(unreported_slots)
        self._rows["reported_attempts"][unreported_slots[is_in_flight]] = 0
        self._request_evidence(unreported_slots[~is_in_flight])

    def _select_incident_updates(self, slots: Array) -> Array:
        """Return at most `MAX_INCIDENT_UPDATES_PER_TICK` of the sorted `slots`, in round-robin order."""
        if len(slots) <= MAX_INCIDENT_UPDATES_PER_TICK:
            return slots
        start = int(np.searchsorted(slots, self._last_updated_slot, side="right"))
        selected_slots = np.roll(slots, -start)[:MAX_INCIDENT_UPDATES_PER_TICK]
        self._last_updated_slot = int(selected_slots[-1])
        return selected_slots

    def _handle_features(self, message: Features) -> None:
        first_level = message.first_level
        last_level = message.last_level
        levels = range(first_level, last_level + 1)
        request_bits = sum(1 << level for level in levels)
        slots, is_current = self._complete_requests(message.slots, message.serials, request_bits)
        values = message.values if slots is message.slots else message.values[is_current]
        classifier_bits = 0
        for classifier_index, entry in enumerate(self._classifiers.entries):
            if first_level <= entry.highest_level:
                classifier_bits |= _get_classifier_bit(classifier_index)
                self._pending_updates[classifier_index].append(slots)
        columns = self._classifiers.catalogue.columns_by_levels[first_level, last_level]
        pending_bits = source_rows.store_features(
            self._rows, self.table.features, slots, first_level, last_level, columns, values, classifier_bits
        )
        self._send_requests(slots, *(level for level in levels if pending_bits >> level & 1))
        if first_level == 1:
            source_rows.schedule_deep_levels(self._rows, slots, view_as_rows(values), self.min_deep_unproven)
            self._send_requests(slots, *DEEP_LEVELS)

    def _handle_purge_result(self, message: PurgeResult) -> None:
        slots, is_current = self._complete_requests(message.slots, message.serials, PURGE_BIT)
        self._rows["oldest"][slots] = message.oldest[is_current]
        self.refresh_features(slots)

    def _handle_classification_result(self, message: ClassificationResult) -> None:
        classifier_index = message.classifier_index
        self._in_flight_counts[classifier_index] -= len(message.slots)
        entry = self._classifiers.entries[classifier_index]
        classifier_bit = _get_classifier_bit(classifier_index)
        slots, is_current = self._complete_requests(message.slots, message.serials, classifier_bit)

        opinion_column = self.table.opinions[:, classifier_index]
        old_opinions = take_rows(opinion_column, slots)
        new_opinions = take_rows(message.opinions, is_current)
        opinion_column.view(_OPINION_BYTES)[slots] = new_opinions.view(_OPINION_BYTES)
        if self._history:
            self._history.record_changes(
                classifier_index, entry, self._rows, slots, old_opinions, new_opinions
            )
        self._combine_opinions(slots)
        self._publish_verdicts(entry, slots, old_opinions, new_opinions)
        if classifier_index == PRIMARY_INDEX and (new_opinions["modifiers"] & WITHDRAWN).any():
            self._request_evidence(slots[get_incident_actions(new_opinions) == WITHDRAW])
        if message.recompute.any():
            self._purge_deep_features(slots[message.recompute[is_current]])

        # These sources changed again while the update was in flight.
        pending_slots = slots[(self._rows["pending_mask"][slots] & classifier_bit) > 0]
        if len(pending_slots):
            self._pending_updates[classifier_index].append(pending_slots)

    def _handle_attention(self, message: Attention) -> None:
        if not len(self._boost_deadlines):
            self._boost_deadlines = np.zeros(len(self._rows), np.int64)
        slots = self.table.find_source_slots(message.records)
        self._boost_deadlines[slots] = self._rows["last_seen"][slots] + BOOST_DURATION
        self._raise_priorities(slots, BOOST_PRIORITY)
        self._publish_priorities(slots)

    def _combine_opinions(self, slots: Array) -> None:
        """Derive `priority` and `flagged` of `slots` from the opinions of all classifiers."""
        opinions = self.table.opinions.take(slots, axis=0)
        self._rows["priority"][slots] = opinions["priority"].max(axis=1)
        if len(self._boost_deadlines):
            is_boosted = self._rows["last_seen"][slots] < self._boost_deadlines[slots]
            self._raise_priorities(slots[is_boosted], BOOST_PRIORITY)
        self._publish_priorities(slots)
        self._rows["flagged"][slots] = self._classifiers.get_flagged_mask(opinions)

    def _publish_verdicts(
        self, entry: ClassifierEntry, slots: Array, old_opinions: Array, new_opinions: Array
    ) -> None:
        """Publish the reportable verdicts, and start the incident updates that cannot wait for a tick."""
        is_reportable = entry.is_reportable[new_opinions["label"]]
        if not is_reportable.any():
            return
        self._bus.publish(self.table.get_verdicts(slots[is_reportable]))
        is_alert = entry.is_alert[new_opinions["label"]]
        self._rows["needs_incident_update"][slots[is_alert]] = True
        has_doubled = self._rows["attempts"][slots] >= 2 * self._rows["reported_attempts"][slots]
        has_new_label = new_opinions["label"] != old_opinions["label"]
        has_higher_level = new_opinions["level"] > old_opinions["level"]
        self._request_evidence(slots[is_alert & (has_doubled | has_new_label | has_higher_level)])

    def _publish_priorities(self, slots: Array) -> None:
        slots = slots[self._has_deep_request_in_flight(slots)]
        if len(slots):
            self._bus.publish(PriorityUpdate(slots, self._rows["priority"][slots]))

    def _raise_priorities(self, slots: Array, min_priority: float) -> None:
        self._rows["priority"][slots] = np.maximum(self._rows["priority"][slots], min_priority)

    def _has_deep_request_in_flight(self, slots: Array) -> Array:
        mask: Array = (self._rows["in_flight_mask"][slots] & DEEP_LEVEL_BITS) > 0
        return mask

    def _purge_deep_features(self, slots: Array) -> None:
        """Discard the features above level 1, and request them again."""
        self.table.features[slots, len(BUILT_IN_FEATURES[1]) :] = np.nan
        self._rows["level"][slots] = 1
        self._rows["pending_mask"][slots] |= DEEP_LEVEL_BITS
        self._raise_priorities(slots, NEW_SOURCE_PRIORITY)
        self._send_requests(slots, *LEVELS)

    def _mark_in_flight(self, slots: Array, request_bit: int) -> tuple[Array, Array, Array]:
        """Return the slots, serials and priorities of the sources that send `request_bit` now."""
        marked_slots, serials = np.empty((2, len(slots)), np.int64)
        priorities = np.empty(len(slots), np.float32)
        count = source_rows.mark_requests_in_flight(
            self._rows, slots, request_bit, marked_slots, serials, priorities
        )
        return marked_slots[:count], serials[:count], priorities[:count]

    def _complete_requests(self, slots: Array, serials: Array, request_bit: int) -> tuple[Array, Array]:
        """Return the `slots` of a reply that still hold the same source, and the mask that selects them."""
        is_current = np.empty(len(slots), np.bool_)
        source_rows.complete_requests(self._rows, slots, serials, request_bit, is_current)
        return slots if is_current.all() else slots[is_current], is_current

    def _send_requests(self, slots: Array, *request_types: int, cutoff: int = 0) -> None:
        """Publish the requests of `request_types` that are pending for `slots` and not in flight."""
        if not len(slots):
            return
        for request_type in request_types:
            marked_slots, serials, priorities = self._mark_in_flight(slots, 1 << request_type)
            if len(marked_slots):
                self._bus.publish(Request(request_type, marked_slots, serials, priorities, cutoff))

    def _send_update(self, classifier_index: int, slots: Array) -> bool:
        """Send a classifier those of `slots` that meet its declarations. Return whether any did."""
        entry = self._classifiers.entries[classifier_index]
        algorithm = entry.actor.algorithm
        classifier_bit = _get_classifier_bit(classifier_index)
        rows = self._rows

        min_attempts = (
            algorithm.min_attempts if algorithm.min_attempts > self._classifiers.min_attempts else 0
        )
        eligible_slots = np.empty(len(slots), np.int64)
        eligible_count = source_rows.select_updates(
            rows,
            slots,
            classifier_bit,
            entry.lowest_level,
            int(min_attempts),
            bool(algorithm.sees_prefixes),
            eligible_slots,
        )
        slots, serials, _ = self._mark_in_flight(eligible_slots[:eligible_count], classifier_bit)
        if not len(slots):
            return False

        if classifier_index != PRIMARY_INDEX:
            order = serials.argsort()  # an algorithm that learns must see the sources in order of arrival
            slots = slots[order]
            serials = serials[order]
        self._in_flight_counts[classifier_index] += len(slots)
        update = Update(
            slots=slots,
            serials=serials,
            identities=self.table.get_identities(slots),
            features=self.table.features.take(slots, axis=0),
            previous=take_rows(self.table.opinions[:, classifier_index], slots),
            pending_since=rows["pending_since"][slots],
        )
        if classifier_index == PRIMARY_INDEX:
            rows["pending_since"][slots] = 0
        self._bus.publish(update, to=entry.actor.name)
        return True

    def _request_evidence(self, slots: Array) -> None:
        """Start an incident update for `slots`. The pipeline turns the reply into findings."""
        if len(slots):
            is_address = ~self._rows["is_prefix"][slots]
            slots = slots[is_address.argsort(kind="stable")]  # a /64 precedes its addresses
            self._rows["reported_attempts"][slots] = self._rows["attempts"][slots]
            self._rows["needs_incident_update"][slots] = False
            self._bus.publish(EvidenceRequest(slots, self.table.get_verdicts(slots)))

    def _remove_sources(self, slots: Array, *, is_eviction: bool) -> None:
        if not len(slots):
            return
        if self._bus.has_subscribers(FinalVerdicts):
            for start in range(0, len(slots), MAX_SOURCES_PER_MESSAGE):
                chunk = self.select_final_slots(slots[start : start + MAX_SOURCES_PER_MESSAGE])
                self._bus.publish(FinalVerdicts(self.table.get_verdicts(chunk)))
        self.table.release_slots(slots, is_eviction=is_eviction)
        if len(self._boost_deadlines):
            self._boost_deadlines[slots] = 0
        self._bus.publish(SourcesRemoved(slots))
