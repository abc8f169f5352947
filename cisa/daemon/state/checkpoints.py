"""Saves and restores sources, windows, algorithm state and log offsets together.

The sources are copied a slice at a time between cycles, so capture continues. Followed files are paused
meanwhile, so the state holds exactly the lines before each saved offset.
"""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event, Lock
from typing import Any

import numpy as np

from cisa.actors.pipeline import Pipeline
from cisa.daemon.process import DRAIN_TIMEOUT_SECONDS
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.live_input import LiveInput
from cisa.daemon.scheduling.scheduler import LiveScheduler
from cisa.daemon.state import checkpoint_file
from cisa.inputs.timelines import INPUT_ID_COUNT, get_timeline_ids
from cisa.records import Array

log = logging.getLogger(__name__)

MAX_SOURCES_PER_SLICE = 1 << 15
MAX_CONTACTS_PER_SLICE = 1 << 17
MIN_INTERVAL_FACTOR = 20  # the interval is at least this multiple of the last checkpoint's duration
MAX_INPUTS = INPUT_ID_COUNT


def load_input_positions(path: Path) -> dict[str, Any]:
    return {
        saved["name"]: saved["position"]
        for part in checkpoint_file.iter_parts(path, "inputs")
        for saved in part
    }


def has_unsaved_position(path: Path, inputs: Sequence[LiveInput]) -> bool:
    """Return whether one of `inputs` can resume from a position, but the checkpoint at `path` has none."""
    saved_positions = load_input_positions(path) if path.exists() else {}
    feeds = (live_input.feed for live_input in inputs)
    return any(feed.get_position() is not None and feed.name not in saved_positions for feed in feeds)


def restore_inputs(path: Path, inputs: Sequence[LiveInput]) -> Array:
    """Restore the flow tables of `inputs`. Return the new ID of each timeline, indexed by its saved ID.

    An input that is no longer configured maps to 0, so its sources follow the clock of the first input.
    """
    inputs_by_name = {live_input.feed.name: live_input for live_input in inputs}
    new_input_ids = np.zeros(MAX_INPUTS, np.uint8)
    for saved_inputs in checkpoint_file.iter_parts(path, "inputs"):
        for saved_index, saved in enumerate(saved_inputs):
            if live_input := inputs_by_name.get(saved["name"]):
                live_input.timelines.restore_state(saved)
                saved_ids = get_timeline_ids(saved_index, len(saved_inputs))
                for saved_id, timeline in zip(saved_ids, live_input.timelines, strict=False):
                    new_input_ids[saved_id] = timeline.input_id
    return new_input_ids


def restore_checkpoint(path: Path, pipeline: Pipeline, inputs: Sequence[LiveInput]) -> None:
    """Restore the inputs, the algorithms and the sources. Call it before the scheduler runs."""
    new_input_ids = restore_inputs(path, inputs)
    for states in checkpoint_file.iter_parts(path, "algorithms"):
        for actor in pipeline.algorithm_actors:
            actor.load_state(states.get(actor.name))
    for saved in checkpoint_file.iter_parts(path, "sources"):
        saved["sources"]["input"] = new_input_ids[saved["sources"]["input"]]
        pipeline.restore_sources(saved)


class Checkpointer:
    """The checkpoint schedule and its failure handling. A subclass defines what is saved, and where."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.failure_count = 0
        self.last_save_time = 0.0  # wall time
        self._save_lock = Lock()
        self._saved_change_count = 0

    def run(self, stopping: Event) -> None:
        duration = 0.0
        while not stopping.wait(max(self.interval, MIN_INTERVAL_FACTOR * duration)):
            start_time = time.monotonic()
            if self._get_change_count() != self._saved_change_count:
                self.save_checkpoint()
            duration = time.monotonic() - start_time

    def save_checkpoint(self) -> bool:
        with self._save_lock:
            try:
                self._store_checkpoint()
            except (OSError, TypeError) as error:
                self.failure_count += 1
                self._saved_change_count = -1
                if self.failure_count.bit_count() == 1:  # powers of two only, to limit log volume
                    log.warning("cannot write the checkpoint, and will try again: %s", error)
                return False
            self.last_save_time = time.time()
            return True

    def save_initial_checkpoint(self) -> None:
        """Save the positions of new inputs, so that after a crash their rotated files are read."""

    def save_final_checkpoint(self) -> None:
        self.save_checkpoint()

    def _get_change_count(self) -> int:
        """Return a counter that changes whenever there is new state to save."""
        raise NotImplementedError

    def _store_checkpoint(self) -> None:
        raise NotImplementedError


class ActorCheckpointer(Checkpointer):
    """Copies the state of running actors."""

    def __init__(
        self,
        scheduler: LiveScheduler,
        workload: ActorWorkload,
        flush_incidents: Callable[[], None],
        interval: float,
    ) -> None:
        super().__init__(interval)
        self._scheduler = scheduler
        self._workload = workload
        self._pipeline = workload.pipeline
        self._flush_incidents = flush_incidents

    def save_final_checkpoint(self) -> None:
        self._scheduler.submit_call(self._workload.publish_ticks).result()
        self._scheduler.wait_until_drained(DRAIN_TIMEOUT_SECONDS)
        self.save_checkpoint()

    def _get_input_state(self) -> Any:
        """Return the position of each input. It runs in the scheduler's thread."""
        raise NotImplementedError

    def _get_change_count(self) -> int:
        return sum(source.processed_count for source in self._scheduler.sources)

    def _copy_state(self, add_part: Callable[[str, Any], None]) -> None:
        scheduler = self._scheduler
        scheduler.signals.pause_files.set()
        try:
            while (snapshot := scheduler.submit_call(self._start_snapshot).result()) is None:
                time.sleep(0.005)
            input_state, algorithm_futures = snapshot
            add_part("inputs", input_state)
            start_slot = 0
            while start_slot < self._pipeline.queries.used_slot_count:
                saved, slot_count = scheduler.submit_call(partial(self._copy_slice, start_slot)).result()
                add_part(f"sources/{start_slot}", saved)
                start_slot += slot_count
        finally:
            scheduler.signals.pause_files.clear()
            scheduler.signals.wake.set()
        for future in algorithm_futures:
            with suppress(TimeoutError):
                future.result(self._workload.stall_seconds)
        add_part("algorithms", {actor.name: actor.saved_state for actor in self._pipeline.algorithm_actors})
        # The incidents of the saved input must be stored first, since that input will not be read again.
        scheduler.submit_call(self._pipeline.bus.deliver_messages).result()
        self._flush_incidents()

    def _start_snapshot(self) -> tuple[Any, list[Future[Any]]] | None:
        """Return the input positions and a future per algorithm's state, or None during a batch."""
        if any(source.remaining_steps for source in self._scheduler.sources):
            return None
        self._saved_change_count = self._get_change_count()
        futures = [thread.submit_call(thread.actor.save_state) for thread in self._workload.threads]
        return self._get_input_state(), futures

    def _copy_slice(self, start_slot: int) -> tuple[dict[str, Any], int]:
        end_slot = min(start_slot + MAX_SOURCES_PER_SLICE, self._pipeline.budget.source_capacity)
        contact_counts = self._pipeline.queries.count_contacts(np.arange(start_slot, end_slot))
        slot_count = int(np.searchsorted(np.cumsum(contact_counts), MAX_CONTACTS_PER_SLICE)) + 1
        return self._pipeline.save_sources(start_slot, slot_count), slot_count


class FileCheckpointer(ActorCheckpointer):
    def __init__(
        self,
        path: Path,
        inputs: Sequence[LiveInput],
        scheduler: LiveScheduler,
        workload: ActorWorkload,
        flush_incidents: Callable[[], None],
        interval: float,
    ) -> None:
        super().__init__(scheduler, workload, flush_incidents, interval)
        self._path = path
        self._inputs = inputs

    def save_initial_checkpoint(self) -> None:
        if has_unsaved_position(self._path, self._inputs):
            self.save_checkpoint()

    def _store_checkpoint(self) -> None:
        with checkpoint_file.write_checkpoint(self._path) as add_part:
            self._copy_state(add_part)

    def _get_input_state(self) -> Any:
        return [live_input.save_state() for live_input in self._inputs]
