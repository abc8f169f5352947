"""The sensor role: inputs and flow tables. With `on_sensors`, it also runs light models."""

import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio.abc
import anyio.to_thread
from msgspec.structs import replace
from nats.aio.client import Client

from cisa.cluster.member import Member, Node
from cisa.cluster.nats.end_events import parse_end_events
from cisa.cluster.nats.layout import CONNECTIONS_STREAM
from cisa.cluster.nats.outbox import Outbox
from cisa.cluster.nats.streams import MIB, open_stream
from cisa.cluster.nats.warm_up import warm_up_transport
from cisa.cluster.sensor.checkpointer import SensorCheckpointer, restore_sensor
from cisa.cluster.sensor.pacing import FilePacer
from cisa.cluster.sensor.sender import Sender
from cisa.cluster.sensor.workload import SensorWorkload
from cisa.compiled.parallel import load_kernels
from cisa.config import Config
from cisa.daemon.feeds import create_live_inputs, resume_feeds
from cisa.daemon.process import ThreadGroup
from cisa.daemon.reload import INPUT_RESTART_KEYS, warn_of_pending_restart
from cisa.daemon.scheduling.scheduler import LiveScheduler, Signals
from cisa.daemon.state.directory import StateDirectory, get_state_path
from cisa.daemon.status import build_process_status
from cisa.daemon.warm_up import select_input_steps
from cisa.errors import CisaError
from cisa.monitoring.status import Status
lazy from cisa.algorithms.model.signal_source import SignalSource, load_signal_codec
lazy from cisa.cluster.sensor.signal_sender import SignalSender

# Intervals between polls of the workers' consumers.
MAX_POLL_SECONDS = 10.0
NO_WORKERS_POLL_SECONDS = 1.0
PAUSED_POLL_SECONDS = 0.5
MIN_POLL_SECONDS = 0.1
FILE_CHECKPOINT_SECONDS = 1.0  # after a crash, this much of a file is published again


def _sends_signals(config: Config) -> bool:
    table = config.algorithms.get("model", {})
    return bool(table.get("enabled", True) and table.get("on_sensors"))


class Sensor(Node):
    def __init__(self, load_config: Callable[[], Config]) -> None:
        config = load_config()
        super().__init__(load_config, config)
        self._config = config
        path = get_state_path(config.state_dir) / ("" if config.state_dir else "sensor")
        name_suffix = f"{zlib.crc32(bytes(path.absolute())) & 0xFFFF:04x}"
        self.member = Member(config, name_suffix, self._set_up_connection)
        self._directory = StateDirectory(path)
        self._signals = Signals()
        self._allowance_requested = anyio.Event()  # used only on the connection's loop
        self._outbox = Outbox(
            self.member.connection, int(config.cluster.buffer_mb * MIB), self._wake_for_files
        )
        self._sender = self._create_sender(config)
        checkpoint_path = self._directory.checkpoint_path if self._directory.has_checkpoint else None
        with load_kernels([*select_input_steps(config), warm_up_transport]):
            feeds = resume_feeds(config, checkpoint_path)
        self._inputs = create_live_inputs(config, feeds, self._sender, self._signals.wake)
        for live_input in self._inputs:
            self._sender.add_input(live_input.feed.name, live_input.supports_backpressure)
        if checkpoint_path:
            restore_sensor(checkpoint_path, self._inputs, self._sender, self._outbox)
        self._workload = SensorWorkload(self._inputs, self._sender, self._outbox, self._request_allowance)
        self._scheduler = LiveScheduler(self._inputs, self._workload, self._signals)
        self._checkpointer = SensorCheckpointer(
            self._directory.checkpoint_path,
            self._inputs,
            self._scheduler,
            self._sender,
            self._outbox,
            self.member.connection,
            self._get_checkpoint_interval(config),
        )

    @asynccontextmanager
    async def run_components(self, tasks: anyio.abc.TaskGroup) -> AsyncIterator[str]:
        async with self.join_cluster(tasks) as ready_message:
            scheduler_thread = ThreadGroup(tasks, self._scheduler.run)
            await anyio.to_thread.run_sync(self._checkpointer.save_initial_checkpoint)
            reader_loops = [live_input.reader.run for live_input in self._inputs]
            input_threads = ThreadGroup(tasks, self._checkpointer.run, *reader_loops)
            yield ready_message
            await input_threads.stop_threads()
            self._signals.pause_files.set()
            await anyio.to_thread.run_sync(self._checkpointer.save_final_checkpoint)
            await scheduler_thread.stop_threads()

    def is_healthy(self) -> bool:
        return self._scheduler.is_healthy()

    def get_status(self) -> Status:
        outbox = self._outbox
        level = self._scheduler.degradation.level
        status = build_process_status(self, self._checkpointer, level, self._inputs)
        member = self.member.get_status(int(level), outbox.sent_count, outbox.sent_bytes, outbox.memory_bytes)
        return replace(status, members=[member], damaged_files=self._directory.corrupt_count)

    def apply_config(self, config: Config) -> None:
        if _sends_signals(config) != _sends_signals(self._config):
            raise CisaError("algorithms.model: a change of `on_sensors` requires a restart")
        if _sends_signals(config):
            assert isinstance(self._sender, SignalSender)
            self._scheduler.submit_call(
                partial(self._sender.replace_codec, load_signal_codec(config))
            ).result()
        self._checkpointer.interval = self._get_checkpoint_interval(config)
        warn_of_pending_restart(self._config, config, INPUT_RESTART_KEYS)

    def _create_sender(self, config: Config) -> Sender:
        if not _sends_signals(config):
            return Sender(self.member, self._outbox)
        source = SignalSource(load_signal_codec(config), config.answer_seconds)
        return SignalSender(self.member, self._outbox, source)

    def _get_checkpoint_interval(self, config: Config) -> float:
        if any(live_input.feed.get_position() is not None for live_input in self._inputs):
            return min(config.checkpoint_seconds, FILE_CHECKPOINT_SECONDS)
        return config.checkpoint_seconds

    def _wake_for_files(self) -> None:
        if any(live_input.supports_backpressure and live_input.has_batch for live_input in self._inputs):
            self._signals.wake.set()

    def _request_allowance(self) -> None:
        self.member.connection.call_soon(self._wake_poller)

    def _wake_poller(self) -> None:
        self._allowance_requested.set()

    async def _set_up_connection(self, client: Client, tasks: anyio.abc.TaskGroup) -> None:
        await open_stream(client, CONNECTIONS_STREAM, may_create=not self.member.connection.has_user)
        tasks.start_soon(self._outbox.run, client)
        tasks.start_soon(self.publish_status, client)
        tasks.start_soon(self._poll_workers, client)

    async def _poll_workers(self, client: Client) -> None:
        """Learn from the consumers whether end events are needed, and how far files may run ahead."""
        pacer = FilePacer()
        manager = client.jsm()
        while True:
            self._allowance_requested = anyio.Event()
            published_bytes = self._sender.packed_bytes - self._outbox.memory_bytes
            consumers = await manager.consumers_info(CONNECTIONS_STREAM)
            descriptions = [consumer.config.description or "" for consumer in consumers]
            self._sender.select_end_events(parse_end_events(descriptions))
            stream = await manager.stream_info(CONNECTIONS_STREAM)
            self._workload.file_byte_limit = published_bytes + pacer.compute_byte_allowance(stream, consumers)
            self._signals.wake.set()
            if not self._workload.has_file_allowance:
                await anyio.sleep(PAUSED_POLL_SECONDS)
                continue
            await anyio.sleep(MIN_POLL_SECONDS)
            with anyio.move_on_after(MAX_POLL_SECONDS if consumers else NO_WORKERS_POLL_SECONDS):
                await self._allowance_requested.wait()
