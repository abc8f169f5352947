"""The console's queries to the workers, and their handler. Tags and field names are the wire format."""

import ipaddress
from typing import Annotated

import anyio.to_thread
import numpy as np
from msgspec import Meta, Struct, field

from cisa.actors.queries import SourceQueries
from cisa.cluster.nats.schema import MALFORMED, MessageRejectedError, Name
from cisa.daemon.lookup import LocalLookup

MAX_PAGE_SIZE = 100

type Offset = Annotated[int, Meta(ge=0, le=1 << 30)]


class PartitionsQuery(Struct, tag="Who"):
    """A request for the worker's partition mask."""


class SourceQuery(Struct, tag="Source"):
    """A request for the details of one source."""

    subject: Name
    include_evidence: bool = field(name="in_depth")


class RanksQuery(Struct, tag="Ranks"):
    """A request for the count by rank of the `max_count` most severe sources, and the total of matches."""

    label: Name | None
    max_count: Offset = field(name="most")


class PageQuery(Struct, tag="Page"):
    """A request for a page of verdicts."""

    label: Name | None
    offset: Offset
    limit: Annotated[int, Meta(ge=0, le=MAX_PAGE_SIZE)]


class SummaryQuery(Struct, tag="Monitor"):
    """A request for an algorithm's monitor summary."""

    algorithm: Name


type Query = PartitionsQuery | SourceQuery | RanksQuery | PageQuery | SummaryQuery


async def handle_query(
    query: Query, partition_mask: int, lookup: LocalLookup, queries: SourceQueries
) -> object:
    """Return the reply to `query`. Raise `MessageRejectedError` if one of its arguments is invalid."""
    try:
        match query:
            case SourceQuery(subject, include_evidence):
                return await lookup.get_source_details(
                    ipaddress.ip_network(subject, strict=False), include_evidence=include_evidence
                )
            case RanksQuery(label, max_count):
                source_ranks, total = await anyio.to_thread.run_sync(queries.get_ranks, label, max_count)
                ranks, counts = np.unique(source_ranks, return_counts=True)
                return list(zip(ranks.tolist(), counts.tolist(), strict=True)), total
            case PageQuery(label, offset, limit):
                return (await lookup.list_sources(label, offset, limit))[0]
            case SummaryQuery(algorithm):
                return await lookup.get_summary(algorithm)
    except (ValueError, LookupError) as error:
        raise MessageRejectedError(MALFORMED, error) from None
    return partition_mask
