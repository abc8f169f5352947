"""The console's lookup of sources and algorithms, by queries to the workers that own them."""

from collections import Counter
from itertools import islice
from typing import Any

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.addresses import Network, split_address
from cisa.bus.partitions import PARTITION_COUNT, compute_partitions
from cisa.cluster.concurrency import map_concurrently
from cisa.cluster.member import Member, describe_shard
from cisa.cluster.nats.connection import UnavailableError
from cisa.cluster.nats.layout import SHARED, format_partitions, get_request_subject
from cisa.cluster.nats.requests import send_request
from cisa.cluster.nats.schema import Count, Mask
from cisa.cluster.queries import (
    MAX_PAGE_SIZE,
    PageQuery,
    PartitionsQuery,
    Query,
    RanksQuery,
    SourceQuery,
    SummaryQuery,
)
from cisa.daemon.futures import await_future
from cisa.incidents.source_details import SourceDetails
from cisa.incidents.verdicts import Verdict

REQUEST_TIMEOUT_SECONDS = 5.0


class ClusterLookup:
    """A lookup whose methods raise `TimeoutError` if the worker that owns the data does not reply."""

    def __init__(self, member: Member, algorithms: AlgorithmSet) -> None:
        self._member = member
        self._algorithms = algorithms
        compute_partitions([0], [0])  # load the kernel before the first request

    async def get_source_details(self, subject: Network, *, include_evidence: bool) -> SourceDetails | None:
        hi, lo = split_address(subject.network_address)
        shard = str(compute_partitions([hi], [lo])[0])
        details: SourceDetails | None = await self._send_query(
            shard, SourceQuery(str(subject), include_evidence), SourceDetails | None
        )
        return details

    async def list_sources(self, label: str | None, offset: int, limit: int) -> tuple[list[Verdict], int]:
        """Return a page of the reachable workers' sources, and the total count.

        The workers first send only their counts by rank, which determine each one's range in the page.
        """
        self._algorithms.classifiers.build_label_mask(label)  # raises for an unknown label
        shards = list(await self._discover_workers())
        query = RanksQuery(label, offset + limit)
        reply_type = tuple[list[tuple[Count, Count]], Count]
        replies = await map_concurrently(lambda shard: self._send_query(shard, query, reply_type), shards)
        runs: list[tuple[int, str, int]] = []
        total_count = 0
        for shard, (rank_counts, match_count) in zip(shards, replies, strict=True):
            runs += [(-rank, shard, count) for rank, count in rank_counts]
            total_count += match_count
        shard_offsets = Counter[str]()
        row_shards: list[str] = []  # the shard that supplies each row of the page
        for _, shard, count in sorted(runs):
            skipped_count = min(count, offset - shard_offsets.total())
            shard_offsets[shard] += skipped_count
            row_shards += [shard] * min(count - skipped_count, limit - len(row_shards))
        pages = await map_concurrently(
            lambda shard: self._fetch_verdicts(shard, label, shard_offsets[shard], row_shards.count(shard)),
            shards,
        )
        iterators = dict(zip(shards, map(iter, pages), strict=True))
        # A page is shorter than expected if sources were removed between the two queries.
        verdicts = [verdict for shard in row_shards for verdict in islice(iterators[shard], 1)]
        return verdicts, total_count

    async def get_summary(self, algorithm: str) -> dict[str, Any] | None:
        actor = self._algorithms.find_actor(algorithm)
        if actor is None:
            return None
        workers = await self._discover_workers() if actor.algorithm.key == "source" else {SHARED: SHARED}
        query = SummaryQuery(algorithm)
        summaries: list[dict[str, Any] | None] = await map_concurrently(
            lambda shard: self._send_query(shard, query, dict[str, Any] | None), workers
        )
        if len(summaries) == 1:
            return summaries[0]
        return _merge_summaries(dict(zip(workers.values(), summaries, strict=True)))

    async def _discover_workers(self) -> dict[str, str]:
        """Return the formatted partitions of each reachable worker, keyed by one of its shards."""
        if not self._member.connection.is_connected:
            raise TimeoutError("the console is not connected to the bus")
        workers = {}
        covered_mask = 0
        masks = await map_concurrently(self._fetch_owner_mask, range(PARTITION_COUNT))
        for partition, mask in enumerate(masks):
            if mask is not None and not covered_mask >> partition & 1:
                workers[str(partition)] = format_partitions(mask)
                covered_mask |= mask
        return workers

    async def _fetch_owner_mask(self, partition: int) -> int | None:
        """Return the partition mask of the worker that owns `partition`, or None if none replies."""
        try:
            mask: int = await self._send_query(str(partition), PartitionsQuery(), Mask)
        except TimeoutError:
            return None
        return mask

    async def _fetch_verdicts(self, shard: str, label: str | None, offset: int, limit: int) -> list[Verdict]:
        verdicts: list[Verdict] = []
        for start in range(0, limit, MAX_PAGE_SIZE):
            page = PageQuery(label, offset + start, min(MAX_PAGE_SIZE, limit - start))
            verdicts += await self._send_query(shard, page, list[Verdict])
        return verdicts

    async def _send_query(self, shard: str, query: Query, reply_type: Any) -> Any:
        member = self._member
        subject = get_request_subject(shard)
        try:
            return await await_future(
                member.connection.submit_request(
                    lambda client: send_request(
                        client, subject, query, reply_type, member.rejected, REQUEST_TIMEOUT_SECONDS
                    )
                )
            )
        except UnavailableError as error:
            raise TimeoutError(f"the worker for {describe_shard(shard)} is not answering: {error}") from None


def _merge_summaries(summaries: dict[str, dict[str, Any] | None]) -> dict[str, Any]:
    """Combine `summaries` into tables with a `partitions` column.

    Values are not added up, since only the algorithm knows which of them are additive.
    """
    merged: dict[str, Any] = {"workers": []}
    for partitions, summary in summaries.items():
        worker_row: dict[str, Any] = {"partitions": partitions}
        for key, value in (summary or {}).items():
            if isinstance(value, list) and all(isinstance(row, dict) for row in value):
                merged.setdefault(key, []).extend({"partitions": partitions, **row} for row in value)
            else:
                worker_row[key] = value
        merged["workers"].append(worker_row)
    return merged
