"""Delivery of sensors' signals to the meta-model, on the worker with the shared algorithms."""

import time
from functools import partial

from cisa.algorithms.contract import Algorithm
from cisa.cluster.nats.layout import SHARED
from cisa.cluster.nats.schema import MALFORMED, MAX_TIME, MIN_TIME, MessageRejectedError, SignalBatch
from cisa.cluster.worker.actors import WorkerActors
from cisa.cluster.worker.clocks import get_timeline_name
from cisa.daemon.futures import await_future
from cisa.errors import CisaError
lazy from cisa.algorithms.model.algorithm import TrainedModel

MAX_SESSIONS = 4096
LOSS_REASON = "signal batches, model unavailable"


def observe_batch(algorithm: Algorithm, batch: SignalBatch) -> str | None:
    """Pass the signals of `batch` to `algorithm`. Return why they were rejected, or None.

    It runs in the algorithm's thread, where a call must not raise.
    """
    if not isinstance(algorithm, TrainedModel):
        return "the algorithm `model` did not start on this worker"
    try:
        codec = algorithm.signal_codec
        if batch.model_checksum != codec.checksum:
            return f"{batch.input_name} runs another model file than this worker"
        signals = codec.decode_signals(batch.signals)
    except (CisaError, ValueError) as error:
        return str(error)
    is_valid = (signals["time"] >= MIN_TIME) & (signals["time"] <= MAX_TIME)
    algorithm.observe_signals(signals[is_valid])
    return None if is_valid.all() else f"{(~is_valid).sum()} signals with an invalid time were dropped"


class SignalReceiver:
    def __init__(self, actors: WorkerActors) -> None:
        self._actors = actors
        self._last_batch_numbers: dict[str, int] = {}  # by session, least recently used first

    async def handle_batch(self, batch: SignalBatch) -> None:
        """Classify the signals of `batch`, unless it repeats one whose reply the sensor missed."""
        server = self._actors.servers["model"]
        if not self._record_batch_number(batch):
            return
        try:
            error = await await_future(
                server.submit_call(lambda: observe_batch(server.actor.algorithm, batch))
            )
        except TimeoutError:
            self._actors.member.lost[LOSS_REASON] += 1
            raise
        await await_future(self._actors.scheduler.submit_call(partial(self._advance_clock, batch)))
        if error:
            raise MessageRejectedError(MALFORMED, error)

    def _record_batch_number(self, batch: SignalBatch) -> bool:
        """Return whether `batch` is newer than every other of its session."""
        last_number = self._last_batch_numbers.pop(batch.session, -1)
        self._last_batch_numbers[batch.session] = max(last_number, batch.batch_number)
        if len(self._last_batch_numbers) > MAX_SESSIONS:
            del self._last_batch_numbers[next(iter(self._last_batch_numbers))]
        return batch.batch_number > last_number

    def _advance_clock(self, batch: SignalBatch) -> None:
        """Advance the timeline of `batch`, whose ticks make the algorithm report its detections."""
        name = get_timeline_name(batch, time.time(), self._actors.pipeline.window)
        timeline = self._actors.readers[SHARED].timelines.advance_clock(name, batch.clock, time.monotonic())
        timeline.supports_backpressure = False  # no batch of connections will tick it
