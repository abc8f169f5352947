"""Algorithms that are keyed by target or globally. One worker runs them, and the others use a proxy.

Connections reach them through the stream. Source updates are sent as requests and are not stored: after a
disconnection, the sources that were missed are classified again.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event
from time import monotonic

import numpy as np
from msgspec.structs import replace

from cisa.actors.algorithm_actor import AlgorithmActor
from cisa.actors.query_kernels import SLOT_BITS
from cisa.bus.local import Bus
from cisa.bus.messages import (
    IDENTITY,
    LEVELS,
    OPINION,
    Attention,
    ClassificationResult,
    FeaturesInvalidated,
    Message,
    SourcesRemoved,
    Update,
)
from cisa.cluster.member import Member
from cisa.cluster.nats.connection import UnavailableError
from cisa.cluster.nats.layout import UPDATES_SUBJECT
from cisa.cluster.nats.requests import send_request
from cisa.cluster.nats.schema import (
    MALFORMED,
    MAX_MESSAGE_BYTES,
    MAX_TIME,
    MIN_TIME,
    ClassificationReply,
    MessageRejectedError,
    SourceChanges,
)
from cisa.cluster.worker.slot_mapper import SlotMapper
from cisa.daemon.scheduling.algorithm_thread import AlgorithmThread
from cisa.features.catalogue import Catalogue
from cisa.records import Array, Records, take_rows

REPLY_TIMEOUT_SECONDS = 3.0
RETRY_DELAY_SECONDS = 1.0  # after a failure; also the interval between heartbeats
MAX_REMOVED_SLOTS = 1 << 13
SLOT = np.dtype(np.int64)


def compute_schema_checksum(actor: AlgorithmActor, catalogue: Catalogue) -> int:
    return zlib.crc32(" ".join((*catalogue.names, *actor.algorithm.classes)).encode())


def _decode_array(data: bytes, dtype: np.dtype[np.generic], count: int | None = None) -> Array:
    if len(data) % dtype.itemsize or count not in (None, len(data) // dtype.itemsize):
        expected = "whole" if count is None else count
        reason = f"expected {expected} rows of {dtype.itemsize} bytes, got {len(data)} bytes"
        raise MessageRejectedError(MALFORMED, reason)
    return np.frombuffer(bytearray(data), dtype)


def _decode_slots(data: bytes) -> Array:
    slots = _decode_array(data, SLOT)
    if (slots >> SLOT_BITS).any() or len(np.unique(slots)) < len(slots):
        raise MessageRejectedError(MALFORMED, f"slots must be distinct and in [0, {1 << SLOT_BITS})")
    return slots


def _decode_opinions(data: bytes, count: int, class_count: int) -> Array:
    opinions = _decode_array(data, OPINION, count)
    fractions = np.concatenate((opinions["confidence"], opinions["priority"]))
    is_valid = (opinions["label"] <= class_count) & (opinions["level"] <= LEVELS[-1])
    if not (is_valid.all() and ((fractions >= 0) & (fractions <= 1)).all()):
        raise MessageRejectedError(
            MALFORMED, "an opinion's label, level, confidence or priority is out of range"
        )
    return opinions


def validate_changes(
    changes: SourceChanges, actor: AlgorithmActor, catalogue: Catalogue
) -> tuple[Array, Update]:
    """Return the removed slots and the update in `changes`. Raise `MessageRejectedError` if it is invalid."""
    if changes.schema_checksum != compute_schema_checksum(actor, catalogue):
        raise MessageRejectedError(
            MALFORMED, f"a worker has other features or classes for {actor.name} than this one"
        )
    slots = _decode_slots(changes.slots)
    feature_count = len(catalogue.names)
    identities = _decode_array(changes.identities, IDENTITY, len(slots))
    features = _decode_array(changes.features, np.dtype(np.float32), len(slots) * feature_count).reshape(
        len(slots), feature_count
    )
    is_valid = (identities["level"] >= LEVELS[0]) & (identities["level"] <= LEVELS[-1])
    is_valid &= (identities["first_seen"] >= MIN_TIME) & (identities["last_seen"] <= MAX_TIME)
    is_valid &= (identities["first_seen"] <= identities["last_seen"]) & (identities["attempts"] >= 0)
    if not is_valid.all() or np.isinf(features[:, : feature_count - len(catalogue.plugin_features)]).any():
        raise MessageRejectedError(
            MALFORMED, "a source's level, times, attempts or features are out of range"
        )
    previous = _decode_opinions(changes.previous, len(slots), len(actor.algorithm.classes))
    update = Update(slots, slots, identities, features, previous, np.zeros(len(slots)))
    return _decode_slots(changes.removed_slots), update


def _select_rows(update: Update, indices: Array) -> Update:
    columns = (
        update.slots,
        update.serials,
        update.identities,
        update.features,
        update.previous,
        update.pending_since,
    )
    return Update(
        *(
            take_rows(column, indices) if column.dtype.names else column.take(indices, axis=0)
            for column in columns
        )
    )


class SharedAlgorithmServer(AlgorithmThread):
    """The thread that runs a shared algorithm, with a global slot for each source of every worker."""

    def __init__(
        self,
        actor: AlgorithmActor,
        bus: Bus,
        wake: Event,
        session: str,
        partition_mask: int,
        publish_boost: Callable[[Records], None],
    ) -> None:
        self._slot_mapper = SlotMapper(actor.context.slots)
        self._session = session
        self._partition_mask = partition_mask
        self._publish_boost = publish_boost
        super().__init__(actor, bus, wake)

    def handle_changes(
        self, changes: SourceChanges, removed_slots: Array, update: Update
    ) -> ClassificationReply:
        """Apply another worker's `changes`. Call it in the algorithm's thread."""
        self._remove_sources(self._slot_mapper.register_worker(changes.session, changes.partition_mask))
        self._remove_sources(self._slot_mapper.release_slots(changes.session, removed_slots))
        result = self._classify_sources(changes.session, update)
        session = f"{self._session}{self._slot_mapper.get_epoch(changes.session):x}"
        return ClassificationReply(session, result.opinions.tobytes(), result.recompute.tobytes())

    def _handle_message(self, message: Message) -> Sequence[Message]:
        if isinstance(message, Update | SourcesRemoved):
            self._remove_sources(self._slot_mapper.register_worker(self._session, self._partition_mask))
            if isinstance(message, Update):
                return [self._classify_sources(self._session, message)]
            self._remove_sources(self._slot_mapper.release_slots(self._session, message.slots))
            return []
        results = self.actor.handle_message(message)
        for result in results:
            if isinstance(result, Attention):
                self._publish_boost(result.records)
        return results

    def _remove_sources(self, global_slots: Array) -> None:
        if len(global_slots):
            self.actor.handle_message(SourcesRemoved(global_slots))

    def _classify_sources(self, session: str, update: Update) -> ClassificationResult:
        """Classify the sources of `update`. Those that get no global slot keep their previous opinion."""
        global_slots = self._slot_mapper.assign_slots(session, update.slots)
        unchanged = self.actor.build_unchanged_result(update)
        mapped_rows = np.flatnonzero(global_slots >= 0)
        self.skipped_count += len(global_slots) - len(mapped_rows)
        if not len(mapped_rows):
            return unchanged
        mapped_update = update if len(mapped_rows) == len(global_slots) else _select_rows(update, mapped_rows)
        (result,) = self.actor.handle_message(replace(mapped_update, slots=global_slots[mapped_rows]))
        assert isinstance(result, ClassificationResult)
        if mapped_update is update:
            return replace(result, slots=update.slots)
        opinions = unchanged.opinions.copy()
        opinions[mapped_rows] = result.opinions
        unchanged.recompute[mapped_rows] = result.recompute
        return replace(unchanged, opinions=opinions)


class SharedAlgorithmProxy(AlgorithmThread):
    """The client of a shared algorithm. The local instance only declares classes and explains opinions."""

    def __init__(
        self,
        actor: AlgorithmActor,
        bus: Bus,
        wake: Event,
        member: Member,
        partition_mask: int,
        catalogue: Catalogue,
    ) -> None:
        self._member = member
        self._partition_mask = partition_mask
        self._catalogue = catalogue
        self._is_on_server = np.zeros(actor.context.slots, np.bool_)
        self._needs_retry = np.zeros(actor.context.slots, np.bool_)
        self._has_retries = False
        self._removed_slots = np.empty(0, SLOT)
        self._server_session = ""
        self._retry_time = 0.0
        self._last_reply_time = 0.0
        super().__init__(actor, bus, wake)

    def _handle_message(self, message: Message) -> Sequence[Message]:
        if isinstance(message, Update):
            return [self._classify_sources(message)]
        if isinstance(message, SourcesRemoved):
            self._removed_slots = np.concatenate(
                (self._removed_slots, message.slots[self._is_on_server[message.slots]])
            )
            self._is_on_server[message.slots] = False
            self._needs_retry[message.slots] = False
        elif monotonic() - self._last_reply_time > RETRY_DELAY_SECONDS:
            with suppress(UnavailableError):
                self._send_changes(None)
                self._request_retries()
        return []

    def _classify_sources(self, update: Update) -> ClassificationResult:
        """Send `update` in chunks. After a failure, the remaining sources keep their previous opinion."""
        result = self.actor.build_unchanged_result(update)
        opinions = result.opinions.copy()
        source_count = len(update.slots)
        row_bytes = SLOT.itemsize + IDENTITY.itemsize + 4 * update.features.shape[1] + OPINION.itemsize
        chunk_size = (MAX_MESSAGE_BYTES * 3 // 4) // row_bytes
        self._is_on_server[update.slots] = True
        for start in range(0, source_count, chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = _select_rows(update, np.arange(source_count)[rows])
            try:
                opinions[rows], result.recompute[rows] = self._send_changes(chunk)
            except UnavailableError:
                self._needs_retry[update.slots[start:]] = True
                self._has_retries = True
                self.skipped_count += source_count - start
                break
        self._request_retries()
        return replace(result, opinions=opinions)

    def _request_retries(self) -> None:
        """Have the missed sources classified again, if the server has replied since the last failure."""
        if self._has_retries and self._last_reply_time > self._retry_time:
            missed = np.flatnonzero(self._needs_retry)
            self._has_retries = False
            self._needs_retry[missed] = False
            self._bus.publish(FeaturesInvalidated(missed))

    def _send_changes(self, update: Update | None) -> tuple[Array, Array]:
        """Send the removed slots and `update`. Return the opinions and the recompute flags of its sources."""
        # The server must remove a slot before an update reuses it.
        while update and len(self._removed_slots) > MAX_REMOVED_SLOTS:
            self._send_changes(None)
        if monotonic() < self._retry_time:
            raise UnavailableError(f"the last request failed less than {RETRY_DELAY_SECONDS} s ago")
        member = self._member
        changes = self._build_changes(update)
        source_count = len(update.slots) if update else 0
        try:
            reply: ClassificationReply = member.connection.submit_request(
                lambda client: send_request(
                    client,
                    UPDATES_SUBJECT,
                    changes,
                    ClassificationReply,
                    member.rejected,
                    REPLY_TIMEOUT_SECONDS,
                )
            ).result()
            opinions = _decode_opinions(reply.opinions, source_count, len(self.actor.algorithm.classes))
            recompute = _decode_array(reply.recompute, np.dtype(np.uint8), source_count) > 0
        except (UnavailableError, MessageRejectedError) as error:
            if isinstance(error, MessageRejectedError):
                member.rejected.record_rejection(UPDATES_SUBJECT, error)
            self._retry_time = monotonic() + RETRY_DELAY_SECONDS
            raise UnavailableError(str(error)) from None
        if self._server_session not in ("", reply.session):  # the server has lost this worker's sources
            self._needs_retry |= self._is_on_server
            self._has_retries = True
        self._server_session = reply.session
        self._last_reply_time = monotonic()
        self._removed_slots = self._removed_slots[MAX_REMOVED_SLOTS:]
        return opinions, recompute

    def _build_changes(self, update: Update | None) -> SourceChanges:
        changes = SourceChanges(
            session=self._member.session,
            partition_mask=self._partition_mask,
            algorithm=self.actor.name,
            schema_checksum=compute_schema_checksum(self.actor, self._catalogue),
            removed_slots=np.unique(self._removed_slots[:MAX_REMOVED_SLOTS]).tobytes(),
        )
        if update:
            changes.slots = update.slots.astype(SLOT).tobytes()
            changes.identities = update.identities.tobytes()
            changes.features = update.features.tobytes()
            changes.previous = update.previous.tobytes()
        return changes
