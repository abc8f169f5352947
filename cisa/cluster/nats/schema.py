"""The messages between the processes of a cluster: MessagePack, in an envelope with the version.

Arrays are sent as raw bytes of a dtype that both sides know, so a message cannot declare its own dtype.
"""

import logging
from collections import Counter
from functools import cache
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct, field

from cisa.bus.partitions import PARTITION_COUNT
from cisa.records import DAY

log = logging.getLogger(__name__)

VERSION = 1
MAX_MESSAGE_BYTES = 512 << 10  # half of the server's default max_payload
MAX_BATCH_RECORDS = 1 << 16
MIN_TIME = -DAY
MAX_TIME = 1 << 58

# Reasons for rejecting a message. They are metric labels.
MALFORMED = "malformed"
OVERSIZED = "oversized"
NEWER_VERSION = "newer version"

type Name = Annotated[str, Meta(max_length=1024)]
type Session = Annotated[str, Meta(max_length=32)]  # new at each start of a process
type Count = Annotated[int, Meta(ge=0, le=1 << 62)]
type Mask = Annotated[int, Meta(ge=0, lt=1 << PARTITION_COUNT)]
type Time = Annotated[int, Meta(ge=MIN_TIME, le=MAX_TIME)]


class BatchPart(Struct, array_like=True):
    """One partition's part of a batch of connections. `packing.py` writes and reads the last four fields."""

    input_name: Name
    session: Session
    batch_number: Count
    partition_mask: Mask  # the partitions that have a part of this batch
    preceding_count: Count  # earlier connections of this session and partition; reveals duplicates and gaps
    clock: Time
    supports_backpressure: bool
    has_end_events: bool
    template: bytes
    columns: bytes
    positions: bytes
    cells: bytes


class SignalBatch(Struct, array_like=True):
    """The signals of a sensor's light models, for the meta-model."""

    input_name: Name
    session: Session
    batch_number: Count
    clock: Time
    model_checksum: Count  # both processes must run the same model
    signals: bytes  # written by `SignalCodec`


class Report(Struct, omit_defaults=True):
    """A worker's findings and clocks, sent to the console."""

    session: Session
    sequence_number: Count = field(name="number")
    partition_mask: Mask = field(name="partitions")
    clocks: Annotated[list[Time], Meta(max_length=512)]
    findings: list[Raw]  # each a `Finding`
    backlogs: Annotated[list[tuple[Time, Time]], Meta(max_length=512)] = []  # as in `InputBacklogs`


class SourceChanges(Struct):
    """A worker's changed sources, for a shared algorithm. Slots are valid only within `session`."""

    session: Session
    partition_mask: Mask = field(name="partitions")
    algorithm: Name
    schema_checksum: Count = field(name="shape")  # of the features and classes, which must match
    removed_slots: bytes = field(name="forgotten")
    slots: bytes = b""
    identities: bytes = b""
    features: bytes = b""
    previous: bytes = b""


class ClassificationReply(Struct):
    """A shared algorithm's reply to `SourceChanges`."""

    session: Session  # changes when the algorithm has lost the worker's sources
    opinions: bytes
    recompute: bytes


class MessageRejectedError(Exception):
    def __init__(self, reason: str, detail: object) -> None:
        super().__init__(f"{reason} ({str(detail)[:200]!r})")
        self.reason = reason


class Rejections(Counter[str]):
    """Counts of rejected messages by reason. The first rejection for each reason is logged."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys((MALFORMED, OVERSIZED, NEWER_VERSION), 0))

    def record_rejection(self, subject: str, error: MessageRejectedError) -> None:
        self[error.reason] += 1
        if self[error.reason] == 1:
            log.warning("skipped a message on %s: %s; further ones are only counted", subject, error)


class _Envelope(Struct):
    version: Annotated[int, Meta(ge=1)]
    body: Raw = Raw()


def encode_message(body: object) -> bytes:
    return msgspec.msgpack.encode({"version": VERSION, "body": body})


def decode_message[T](data: bytes, message_type: type[T] | Any) -> T:
    """Decode an envelope with a body of `message_type`. Raise `MessageRejectedError` if it is invalid."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise MessageRejectedError(OVERSIZED, f"{len(data)} bytes")
    # This pass only skips the body, so it rejects a declared length that exceeds the message before
    # anything of that length is allocated.
    envelope: _Envelope = decode_body(data, _Envelope)
    if envelope.version > VERSION:
        raise MessageRejectedError(NEWER_VERSION, f"version {envelope.version}; this release reads {VERSION}")
    return decode_body(envelope.body, message_type)


def decode_body[T](data: bytes | Raw, message_type: type[T] | Any) -> T:
    try:
        body: T = _get_decoder(cast(Any, message_type)).decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise MessageRejectedError(MALFORMED, error) from None
    return body


@cache
def _get_decoder(message_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(message_type)
