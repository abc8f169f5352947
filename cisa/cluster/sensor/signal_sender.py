"""The publisher of a sensor that runs light models, and sends their signals instead of connections."""

from collections.abc import Iterable, Iterator
from typing import Any

from cisa.algorithms.model.signal_source import SignalSource
from cisa.cluster.member import Member
from cisa.cluster.nats.layout import SIGNALS_SUBJECT
from cisa.cluster.nats.outbox import Outbox, PublishBatch
from cisa.cluster.nats.schema import MAX_TIME, MIN_TIME, SignalBatch, encode_message
from cisa.cluster.sensor.sender import InputBuffer, Sender
from cisa.inputs.table.flows import Events
from cisa.inputs.table.ring import EndEvents
from cisa.learning.light.signals import MAX_SIGNALS_PER_MESSAGE, SignalCodec
from cisa.records import RECORD, Records, concatenate_rows, select_fields


class SignalSender(Sender):
    def __init__(self, member: Member, outbox: Outbox, source: SignalSource) -> None:
        super().__init__(member, outbox)
        self.needs_end_events = int(EndEvents.ALL)
        self._source = source
        self._pending_signals: dict[str, list[Records]] = {}  # by the session of the input's buffer

    def select_end_events(self, flags: int) -> None:
        """Ignore the workers' `flags`: the light models need every end event."""

    def replace_codec(self, codec: SignalCodec) -> None:
        """Send the signals of the previous model, then run the model of `codec`."""
        self.send_all()
        self._source.replace_codec(codec)

    def publish_batch(self, events: Events, input_id: int, clock: int, arrival_time: float) -> Iterator[None]:
        self.clocks[input_id] = clock
        self._source.add_events(events)
        self._buffer_signals(input_id, self._source.iter_signals())
        return iter(())

    def publish_tick(self, input_id: int, now: int) -> None:
        """Release the connections that wait for their windows while the input is idle."""
        self.clocks[input_id] = now
        self._buffer_signals(input_id, self._source.iter_signals(now, input_id))

    def get_pending_events(self) -> Events | None:
        return Events(*self._source.streams.get_pending_events())

    def restore_pending_events(self, saved: Any) -> None:
        self._source.add_events(Events(*(select_fields(records, RECORD) for records in saved)))

    def _buffer_signals(self, input_id: int, signal_arrays: Iterable[Records]) -> None:
        buffer = self._get_buffer(input_id)
        for signals in filter(len, signal_arrays):
            self._pending_signals.setdefault(buffer.session, []).append(signals)
            buffer.record_count += len(signals)
            if buffer.record_count >= MAX_SIGNALS_PER_MESSAGE:
                self._flush_buffer(buffer, self.clocks[input_id])

    def _flush_buffer(self, buffer: InputBuffer, clock: int) -> None:
        all_signals = concatenate_rows(self._pending_signals.pop(buffer.session, []))
        buffer.record_count = 0
        codec = self._source.codec
        for start in range(0, len(all_signals), MAX_SIGNALS_PER_MESSAGE):
            signals = all_signals[start : start + MAX_SIGNALS_PER_MESSAGE]
            if self._drop_if_full(buffer, len(signals)):
                continue
            buffer.batch_count += 1
            message = SignalBatch(
                input_name=buffer.name,
                session=buffer.session,
                batch_number=buffer.batch_count,
                clock=min(max(clock, MIN_TIME), MAX_TIME),
                model_checksum=codec.checksum,
                signals=codec.encode_signals(signals),
            )
            self._enqueue_batch(PublishBatch({SIGNALS_SUBJECT: encode_message(message)}, len(signals)))
