"""The reader for pcap and pcapng capture files."""

import numpy as np

from cisa.inputs.flows.exports import ExportDecoder
from cisa.inputs.packets import pcap, pcapng
from cisa.inputs.packets.decoder import FrameDecoder
from cisa.inputs.packets.exports import DATAGRAM
from cisa.inputs.packets.fragments import ExportReassembler
from cisa.inputs.packets.frames import FRAME, CorruptCaptureError
from cisa.inputs.packets.logged import add_firewall_verdicts
from cisa.inputs.packets.octets import as_byte_array
from cisa.inputs.reader import InputStats
from cisa.records import Array, Records, concatenate_rows, take_rows

_MAGIC_BYTES = 12
_FRAME_BATCH_SIZE = 1 << 18  # per kernel call


def is_capture(head: bytes) -> bool:
    """Return whether `head`, the first 12 or more bytes of a file, identifies pcap or pcapng."""
    return head[:4] in pcap.MAGICS or (head[:4] == pcapng.MAGIC and head[8:12] in pcapng.BYTE_ORDERS)


class CaptureReader:
    """A `Reader` for captures. A corrupt container stops it with a warning; earlier records remain valid."""

    def __init__(self) -> None:
        self.stats = InputStats()
        self._decoder = FrameDecoder(self.stats)
        self._frames = np.zeros(_FRAME_BATCH_SIZE, FRAME)
        self._exports = np.zeros(_FRAME_BATCH_SIZE, DATAGRAM)
        self._export_decoder = ExportDecoder(self.stats)
        self._reassembler: ExportReassembler | None = None  # created for the first export or fragment
        self._container: pcap.PcapParser | pcapng.PcapngParser | None = None
        self._skip_bytes = 0  # bytes of an oversized block that remain to be skipped
        self._is_stopped = False

    def parse_records(self, data: memoryview, final: bool) -> tuple[Records, int]:
        parts: list[Records] = []
        offset = len(data)
        try:
            if not self._is_stopped:
                offset = self._read_container(as_byte_array(data), parts)
            if final and offset != len(data):
                raise CorruptCaptureError("capture cut off mid-packet")
        except CorruptCaptureError as error:
            frame_count = self._decoder.frame_count
            self.stats.add_rejection(str(error), f"packet {frame_count + 1}")
            self.stats.add_warning(f"{error}: nothing after packet {frame_count} could be read")
            self._is_stopped = True
            offset = len(data)
        if final and not self.stats.received:
            self.stats.add_warning("the capture holds no packets")
        if final and self._reassembler and (incomplete_count := self._reassembler.incomplete_count):
            self.stats.add_warning(f"flow exports skipped for a missing fragment: {incomplete_count:,}")
        self._skip_bytes = max(offset - len(data), 0)
        return concatenate_rows(parts), offset - self._skip_bytes

    def _read_container(self, data: Array, parts: list[Records]) -> int:
        """Append the records in `data` to `parts`. Return the next offset, which may exceed `len(data)`."""
        if self._container is None:
            if len(data) < _MAGIC_BYTES:
                return 0
            head = data[:_MAGIC_BYTES].tobytes()
            if not is_capture(head):
                raise CorruptCaptureError("not a capture")
            self._container = pcap.PcapParser() if head[:4] in pcap.MAGICS else pcapng.PcapngParser()
        offset = self._skip_bytes
        while offset < len(data):
            frame_count, next_offset = self._container.index_frames(data, offset, self._frames)
            if frame_count:
                parts.append(self._decode_with_exports(data, self._frames[:frame_count]))
            if next_offset == offset:
                break
            offset = next_offset
        return offset

    def _decode_with_exports(self, data: Array, frames: Array) -> Records:
        """Decode `frames`, inserting the flow records of each export after its packet."""
        frames = add_firewall_verdicts(data, frames)
        packets, exports = self._decoder.decode_frames(data, frames, self._exports)
        if not len(exports):
            return packets
        self._reassembler = self._reassembler or ExportReassembler()
        data, exports = self._reassembler.reassemble_exports(data, exports)
        if not len(exports):
            return packets
        flows, flow_counts = self._export_decoder.decode_datagrams(data, exports)
        # The export packet is retained too, or a scan could evade detection by imitating exports.
        sort_keys = np.concatenate([np.arange(len(packets)), np.repeat(exports["row"], flow_counts)])
        return take_rows(concatenate_rows([packets, flows]), sort_keys.argsort(kind="stable"))
