"""The frame descriptor that capture files and live rings pass to the decoder, and its parse statuses."""

import numpy as np
lazy from scapy import data as scapy_data

FRAME = np.dtype(
    [
        ("time", "i8"),  # negative if the frame has no timestamp
        ("start", "i8"),  # offset in the data buffer
        ("captured", "u4"),
        ("length", "u4"),  # on the wire
        ("layer", "i4"),  # type of the first header: see links.py
        # What the frame's source knows about the packet. These are 0 for a wire capture.
        ("marks", "u1"),
        ("form", "u1"),
        ("outcome", "u1"),
        ("parse_status", "u1"),  # set by the decoder
    ],
    align=True,
)

# Parse statuses. Those above IGNORED are rejections.
READ, IGNORED, TRUNCATED, BAD_IP, SNAP_TRUNCATED, TOO_DEEP, UNSUPPORTED, BAD_BLOCK = range(8)

REJECTION_REASONS = {
    TRUNCATED: "packet ends inside a header",
    BAD_IP: "malformed IP header",
    SNAP_TRUNCATED: "header cut off by the snap length",
    TOO_DEEP: "headers nested too deeply",
    UNSUPPORTED: "unsupported link type",
    BAD_BLOCK: "malformed packet block",
}

MAX_BLOCK_BYTES = 1 << 20  # one packet or block, including its header
PREFETCH_DISTANCE_BYTES = 2048  # between a prefetch and its use, when iterating over packets


class CorruptCaptureError(Exception):
    """The next packet cannot be located. The message is a fixed phrase, because it labels a metric."""


def format_link_type(link_type: int) -> str:
    """Format `link_type` as its number and, if scapy knows it, its registry name: "189 (USB_LINUX)"."""
    for name, value in vars(scapy_data).items():
        if name.startswith("DLT_") and value == link_type:
            return f"{link_type} ({name.removeprefix('DLT_')})"
    return str(link_type)
