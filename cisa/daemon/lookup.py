"""Queries about sources and algorithms. The results contain nothing about incidents."""

from functools import partial
from typing import Any, Protocol

import anyio
import anyio.to_thread
import numpy as np

from cisa.addresses import Network
from cisa.daemon.futures import await_future
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.scheduler import LiveScheduler
from cisa.incidents.source_details import SourceDetails, build_verdict_changes, summarize_targets
from cisa.incidents.verdicts import Verdict, render_verdicts

SUMMARY_TIMEOUT_SECONDS = 2.0


class Lookup(Protocol):
    async def get_source_details(self, subject: Network, *, include_evidence: bool) -> SourceDetails | None:
        """Return the verdict on `subject`, with its targets and history if `include_evidence` is set."""

    async def list_sources(self, label: str | None, offset: int, limit: int) -> tuple[list[Verdict], int]:
        """Return a page of verdicts, most severe first, and the number that match `label`."""

    async def get_summary(self, algorithm: str) -> dict[str, Any] | None:
        """Return the result of the algorithm's `monitor`, or None if there is no such algorithm."""


class LocalLookup:
    """Queries the actors of this process."""

    def __init__(self, scheduler: LiveScheduler, workload: ActorWorkload) -> None:
        self._scheduler = scheduler
        self._workload = workload
        self._queries = workload.pipeline.queries
        self._classifiers = workload.pipeline.classifiers

    async def get_source_details(self, subject: Network, *, include_evidence: bool) -> SourceDetails | None:
        read_details = partial(self._read_source_details, subject, include_evidence)
        return await await_future(self._scheduler.submit_call(read_details))

    async def list_sources(self, label: str | None, offset: int, limit: int) -> tuple[list[Verdict], int]:
        # The scheduler's thread only copies the page. Ranking a large table there would delay verdicts.
        slots, total = await anyio.to_thread.run_sync(self._queries.rank_sources, label, offset + limit)
        copy_page = partial(self._queries.get_verdicts, slots[offset:])
        page = await await_future(self._scheduler.submit_call(copy_page))
        verdicts = await anyio.to_thread.run_sync(list, render_verdicts(self._classifiers, page))
        return verdicts, total

    async def get_summary(self, algorithm: str) -> dict[str, Any] | None:
        for thread in self._workload.threads:
            if thread.actor.name == algorithm:
                with anyio.fail_after(SUMMARY_TIMEOUT_SECONDS):
                    return await await_future(thread.submit_call(thread.actor.get_summary))
        return None

    def _read_source_details(self, subject: Network, include_evidence: bool) -> SourceDetails | None:
        slot = self._queries.resolve_subject(subject)
        if slot is None:
            return None
        verdict = next(render_verdicts(self._classifiers, self._queries.get_verdicts(np.array([slot]))))
        if not include_evidence:
            return SourceDetails(verdict)
        targets = summarize_targets(self._queries.get_contacts(slot))
        changes = self._queries.get_verdict_changes(self._queries.get_key(slot))
        return SourceDetails(verdict, targets, build_verdict_changes(self._classifiers, changes))
