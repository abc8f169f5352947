"""The data manager, which owns the window of every source and serves requests in priority order.

A `Store` message is handled on delivery, so it precedes everything else. Feature and purge requests are
queued.
"""

import logging
from collections import Counter
from collections.abc import Callable

import numpy as np

from cisa.actors.algorithm_actor import get_read_only_view
from cisa.actors.budget import Budget
from cisa.actors.plugin_calls import format_error
from cisa.actors.queue import RequestQueue
from cisa.actors.scan_coverage import pack_coverage
from cisa.algorithms.contract import Context
from cisa.algorithms.rules import get_incident_actions
from cisa.bus.local import Bus
from cisa.bus.messages import (
    PRIMARY_INDEX,
    PURGE,
    Evidence,
    EvidenceRequest,
    Features,
    FeaturesInvalidated,
    PriorityUpdate,
    PurgeResult,
    Request,
    SourcesRemoved,
    Store,
    Verdicts,
)
from cisa.features.catalogue import Catalogue, Contacts, Feature
from cisa.features.store import WindowStore, sample_contacts
from cisa.records import Array

log = logging.getLogger(__name__)

MAX_SOURCES_PER_BATCH = 1 << 14
MAX_CONTACTS_PER_BATCH = 1 << 18  # a few milliseconds of work
MAX_SCANS_PER_BATCH = 128  # bounds the copied contacts

type FeatureRunner = Callable[[Feature, Contacts], Array]


class DataManager:
    """The actor that stores contacts, computes features and purges expired contacts."""

    def __init__(
        self, bus: Bus, catalogue: Catalogue, budget: Budget, context: Context, compute_feature: FeatureRunner
    ) -> None:
        self.windows = WindowStore(budget.source_capacity, budget.contact_capacity)
        self.queue = RequestQueue(budget.source_capacity)
        self.eviction_count = 0
        self.feature_failures: Counter[str] = Counter()
        self._bus = bus
        self._catalogue = catalogue
        self._context = context  # a reload changes its home networks
        self._compute_feature = compute_feature
        bus.subscribe(Store, self._store_records)
        bus.subscribe(Request, self.queue.enqueue_request)
        bus.subscribe(PriorityUpdate, self.queue.update_priorities)
        bus.subscribe(SourcesRemoved, self._remove_sources)
        bus.subscribe(EvidenceRequest, self._publish_evidence)

    def serve_next_batch(self) -> bool:
        """Serve one batch of queued requests. Return False if no request was eligible."""
        batch = self.queue.dequeue_batch(MAX_SOURCES_PER_BATCH, self._get_batch_limit)
        if batch is None:
            return False
        if batch.request_type == PURGE:
            oldest_times = self.windows.expire_contacts(batch.slots, batch.cutoffs, self._context.window)
            self._bus.publish(PurgeResult(batch.slots, batch.serials, oldest_times))
        else:
            values = self._compute_features(batch.request_type, batch.last_type, batch.slots)
            self._bus.publish(
                Features(batch.request_type, batch.last_type, batch.slots, batch.serials, values)
            )
        return True

    def _get_batch_limit(self, slots: Array) -> int:
        """Return how many leading `slots` it takes to reach `MAX_CONTACTS_PER_BATCH` contacts."""
        if len(self.windows) < MAX_CONTACTS_PER_BATCH:
            return len(slots)
        cumulative_counts = self.windows.get_contact_counts(slots).cumsum()
        return int(cumulative_counts.searchsorted(MAX_CONTACTS_PER_BATCH)) + 1

    def _store_records(self, message: Store) -> None:
        chunk_size = self.windows.capacity // 4
        for start in range(0, len(message.record_indices), chunk_size):
            rows = slice(start, start + chunk_size)
            slots = message.slots[rows]
            if len(self.windows) + len(slots) > self.windows.capacity:
                self._evict_contacts()
            self.windows.add_records(
                message.records,
                message.record_indices[rows],
                slots,
                message.partitions[rows],
                self._context.home_networks,
            )

    def _evict_contacts(self) -> None:
        previous_count = len(self.windows)
        truncated_slots = self.windows.evict_contacts()
        self._bus.publish(FeaturesInvalidated(truncated_slots))
        self.eviction_count += previous_count - len(self.windows)

    def _remove_sources(self, message: SourcesRemoved) -> None:
        self.queue.cancel_requests(message.slots)
        self.windows.clear_windows(message.slots)

    def _publish_evidence(self, message: EvidenceRequest) -> None:
        actions = get_incident_actions(message.verdicts.opinions[:, PRIMARY_INDEX])
        for start in range(0, len(actions), MAX_SCANS_PER_BATCH):
            rows = slice(start, start + MAX_SCANS_PER_BATCH)
            slots = message.slots[rows]
            contacts = self.windows.get_contacts(slots)
            scopes = self.windows.compute_scopes(slots, contacts, actions[rows])
            examples, answered = sample_contacts(contacts)
            hosts, services = pack_coverage(contacts, scopes)
            verdicts = Verdicts(
                message.verdicts.identities[rows],
                message.verdicts.features[rows],
                message.verdicts.opinions[rows],
            )
            self._bus.publish(Evidence(verdicts, examples, answered, scopes, hosts, services))

    def _compute_features(self, first_level: int, last_level: int, slots: Array) -> Array:
        """Return a row per slot, with the catalogue's columns. Only those of the levels are computed."""
        values = self.windows.compute_features(first_level, last_level, slots)
        plugin_features = self._catalogue.get_plugin_features(first_level, last_level)
        if not plugin_features:
            return values
        contacts = Contacts(*map(get_read_only_view, self.windows.get_contacts(slots)))
        values = np.pad(values, ((0, 0), (0, len(self._catalogue.plugin_features))))
        for feature in plugin_features:
            column = self._catalogue.column_by_name[feature.name]
            values[:, column] = self._compute_plugin_feature(feature, contacts)
        return values

    def _compute_plugin_feature(self, feature: Feature, contacts: Contacts) -> Array:
        """Return the value of `feature` for each source in `contacts`, or NaN if the plugin raises."""
        column = np.full(len(contacts.starts) - 1, np.nan, np.float32)
        try:
            column[:] = self._compute_feature(feature, contacts)
        except Exception as error:
            self.feature_failures[feature.name] += 1
            # Log only at powers of two, so that a feature that always fails cannot flood the log.
            if self.feature_failures[feature.name].bit_count() == 1:
                log.warning("feature %s failed: %s", feature.name, format_error(error))
        return column
