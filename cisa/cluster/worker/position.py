"""A worker's position in the connections stream, as stored in each checkpoint."""

from typing import Annotated

from msgspec import Meta, Struct

from cisa.cluster.nats.schema import Time
from cisa.cluster.worker.assembler import Cursor
from cisa.daemon.state.checkpoints import MAX_INPUTS


class StreamPosition(Struct):
    stream: str  # the identity of the stream that the cursors refer to
    cursors: dict[int, Cursor]  # by partition
    timelines: list[tuple[str, Annotated[int, Meta(ge=0, lt=MAX_INPUTS)], Time]]  # name, input ID, clock
