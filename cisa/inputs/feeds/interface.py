"""Live capture on network interfaces.

All interfaces form one input, merged by timestamp, because a request and its response may arrive on
different interfaces: a tap has a port for each direction, and routes can be asymmetric.
"""

import contextlib
import errno
import select
import socket
import time
from collections.abc import Mapping

import numpy as np

from cisa.errors import CisaError
from cisa.inputs.packets.decoder import FrameDecoder
from cisa.inputs.packets.ring import BLOCK_COUNT, CaptureRing
from cisa.inputs.reader import InputStats
from cisa.records import SECOND, Records, concatenate_rows, create_empty_records, take_rows

_BATCH_INTERVAL_SECONDS = 0.5  # unless `_BATCH_READY_BLOCKS` blocks are ready sooner
_POLL_INTERVAL_SECONDS = 0.05
_BATCH_READY_BLOCKS = BLOCK_COUNT * 3 // 8
_MAX_BATCH_BLOCKS = BLOCK_COUNT // 2
_RING_LATENCY_MICROSECONDS = (
    SECOND // 200
)  # maximum delay from a packet's timestamp to its appearance in a ring
_REOPEN_INTERVAL_SECONDS = 0.2


def _open_ring(interface: str, expression: str | None) -> CaptureRing:
    """Open a capture ring on `interface`, converting OS errors to a `CisaError` that states the remedy."""
    error_prefix = f"cannot capture on {interface}"
    if not hasattr(socket, "AF_PACKET"):
        raise CisaError(f"{error_prefix}: live capture needs Linux")
    try:
        return CaptureRing(interface, expression)
    except PermissionError:
        advice = "run as root, or give the service AmbientCapabilities=CAP_NET_RAW"
        raise CisaError(f"{error_prefix}: it needs CAP_NET_RAW; {advice}") from None
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise CisaError(f"{error_prefix}: {error.strerror or error}") from None
        available_names = ", ".join(name for _, name in socket.if_nameindex())
        raise CisaError(f"{error_prefix}: no such interface (this machine has {available_names})") from None


class InterfaceFeed:
    """A `Feed` that keeps capturing after a link goes down, or is deleted and recreated."""

    supports_backpressure = False

    def __init__(self, filters: Mapping[str, str | None]) -> None:
        """Open a ring for each interface name in `filters`, whose values are capture filters or None."""
        self.name = f"interface:{','.join(sorted(filters))}"
        self.stats = InputStats()
        self._down_links: set[str] = set()
        self.batching_delay_seconds = 0.0
        self._filters = filters
        self._decoder = FrameDecoder(self.stats)
        self._buffered = create_empty_records()  # retained until no ring can produce an earlier packet
        self._last_batch_time = 0.0
        self._last_reopen_time = 0.0
        self._oldest_packet_time: float | None = None
        with contextlib.ExitStack() as exit_stack:
            self._rings = {
                name: exit_stack.enter_context(contextlib.closing(_open_ring(name, expression)))
                for name, expression in filters.items()
            }
            exit_stack.pop_all()
        if any("vlan" in (expression or "") for expression in filters.values()):
            warning = "the kernel removes the outer VLAN tag before the filter sees a packet"
            self.stats.set_condition(warning, is_active=True)

    def poll_batch(self, timeout: float) -> Records | None:
        deadline = time.monotonic() + timeout
        self._check_links()
        while not len(self._buffered) and not self._has_ready_blocks(1):
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return None
            poller = select.poll()
            for ring in self._rings.values():
                poller.register(ring, select.POLLIN)
            poller.poll(1000 * remaining)
            self._check_links()
        start_time = time.monotonic()
        while (
            time.monotonic() < self._last_batch_time + _BATCH_INTERVAL_SECONDS
            and not self._has_ready_blocks(_BATCH_READY_BLOCKS)
        ):
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._last_batch_time = time.monotonic()
        self.batching_delay_seconds = self._last_batch_time - start_time
        for name in list(self._down_links):
            self._update_link_warning(name, self._rings[name])
        parts = [self._read_ring(ring) for ring in self._rings.values()]
        records = parts[0] if len(parts) == 1 else self._merge_by_time(parts)
        self._oldest_packet_time = int(records["time"][0]) / SECOND if len(records) else None
        return records

    def _has_ready_blocks(self, block_count: int) -> bool:
        return any(ring.has_ready_blocks(block_count) for ring in self._rings.values())

    def _read_ring(self, ring: CaptureRing) -> Records:
        blocks, frames = ring.get_ready_frames(_MAX_BATCH_BLOCKS)
        records = self._decoder.decode_frames(ring.data, frames)[0] if len(frames) else create_empty_records()
        ring.release_blocks(blocks)
        if drop_count := ring.read_drop_count():
            self.stats.lost["capture ring full"] += drop_count
        return records

    def _merge_by_time(self, parts: list[Records]) -> Records:
        """Merge `parts` by timestamp. Return the records up to the watermark and buffer the rest."""
        now = time.time_ns() // 1000
        watermark = min(ring.get_watermark(now) for ring in self._rings.values()) - _RING_LATENCY_MICROSECONDS
        records = concatenate_rows([self._buffered, *parts])
        times = np.ascontiguousarray(records["time"])
        if times.max(initial=0) > now + SECOND:  # The host's clock was set back.
            watermark = times.max()
        records = take_rows(records, times.argsort(kind="stable"))
        ready_count = np.count_nonzero(times <= watermark)
        self._buffered = records[ready_count:]
        return records[:ready_count]

    def _check_links(self) -> None:
        """Warn about links that went down, and reopen interfaces that were deleted and recreated."""
        may_reopen = time.monotonic() > self._last_reopen_time + _REOPEN_INTERVAL_SECONDS
        for name, ring in self._rings.items():
            self._update_link_warning(name, ring)
            if may_reopen and ring.is_interface_removed() and not ring.has_ready_blocks(1):
                self._last_reopen_time = time.monotonic()
                with contextlib.suppress(CisaError):  # The interface does not exist yet.
                    self._rings[name] = _open_ring(name, self._filters[name])
                    ring.close()

    def _update_link_warning(self, name: str, ring: CaptureRing) -> None:
        if ring.check_link_down():
            self._down_links.add(name)
        elif name in self._down_links and ring.is_link_up():
            self._down_links.remove(name)
        warning = f"{name} is down; capture resumes when it is up"
        self.stats.set_condition(warning, is_active=name in self._down_links)

    def get_batch_age(self) -> float:
        """Return the seconds since the oldest packet of the last batch was captured."""
        return 0.0 if self._oldest_packet_time is None else max(time.time() - self._oldest_packet_time, 0.0)

    def get_position(self) -> None:
        return None

    def close(self) -> None:
        for ring in self._rings.values():
            ring.close()
