"""A sensor's checkpoint: file offsets and flows, with the messages that the stream has not stored yet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cisa.cluster.nats.connection import NatsConnection
from cisa.cluster.nats.outbox import Outbox, PublishBatch
from cisa.cluster.sensor.sender import Sender
from cisa.daemon.process import DRAIN_TIMEOUT_SECONDS
from cisa.daemon.scheduling.live_input import LiveInput
from cisa.daemon.scheduling.scheduler import LiveScheduler
from cisa.daemon.state import checkpoint_file
from cisa.daemon.state.checkpoints import Checkpointer, has_unsaved_position, restore_inputs
from cisa.inputs.table.flows import Events


def restore_sensor(path: Path, inputs: Sequence[LiveInput], sender: Sender, outbox: Outbox) -> None:
    restore_inputs(path, inputs)
    for saved in checkpoint_file.iter_parts(path, "pending_events"):
        sender.restore_pending_events(saved)
    for messages, item_count in checkpoint_file.iter_parts(path, "unsent"):
        outbox.enqueue_batch(PublishBatch(messages, item_count))


class SensorCheckpointer(Checkpointer):
    def __init__(
        self,
        path: Path,
        inputs: Sequence[LiveInput],
        scheduler: LiveScheduler,
        sender: Sender,
        outbox: Outbox,
        connection: NatsConnection,
        interval: float,
    ) -> None:
        super().__init__(interval)
        self._path = path
        self._inputs = inputs
        self._scheduler = scheduler
        self._sender = sender
        self._outbox = outbox
        self._connection = connection

    def save_initial_checkpoint(self) -> None:
        if has_unsaved_position(self._path, self._inputs):
            self.save_checkpoint()

    def save_final_checkpoint(self) -> None:
        self._scheduler.wait_until_drained(DRAIN_TIMEOUT_SECONDS)
        self._scheduler.submit_call(self._sender.send_all).result()
        self._outbox.flush(DRAIN_TIMEOUT_SECONDS if self._connection.is_connected else 0)
        self.save_checkpoint()

    def _get_change_count(self) -> int:
        return self._sender.packed_bytes + sum(live_input.processed_count for live_input in self._inputs)

    def _store_checkpoint(self) -> None:
        input_states, pending_events, unsent_batches = self._scheduler.submit_call(self._copy_state).result()
        with checkpoint_file.write_checkpoint(self._path) as add_part:
            add_part("inputs", input_states)
            if pending_events is not None:
                add_part("pending_events", pending_events)
            for index, batch in enumerate(unsent_batches):
                add_part(f"unsent/{index}", batch)

    def _copy_state(self) -> tuple[list[dict[str, Any]], Events | None, list[PublishBatch]]:
        self._sender.send_all()
        self._saved_change_count = self._get_change_count()
        input_states = [live_input.save_state() for live_input in self._inputs]
        return input_states, self._sender.get_pending_events(), self._outbox.get_unsent_batches()
