"""The running daemon, as the HTTP API sees it: verdicts combined with their incidents."""

from functools import partial
from typing import Any

import anyio.to_thread
from msgspec.structs import replace

from cisa.addresses import Network
from cisa.builder.service import ModelBuilder
from cisa.daemon.backend import Backend
from cisa.daemon.futures import await_future
from cisa.daemon.history_service import HistoryService
from cisa.daemon.incident_service import IncidentService
from cisa.daemon.process import Process
from cisa.incidents.membership import add_group_incidents
from cisa.incidents.silences import Silences
from cisa.incidents.source_details import SourceDetails
from cisa.incidents.triage import Triage
from cisa.incidents.verdicts import Verdict, add_incidents, build_incident_verdict
from cisa.monitoring.status import Status


class LiveView:
    def __init__(
        self,
        process: Process,
        backend: Backend,
        incidents: IncidentService,
        history: HistoryService,
        triage: Triage,
        silences: Silences,
        builder: ModelBuilder,
    ) -> None:
        self.history = history.queries
        self._history_service = history
        self.database = incidents.database
        self.triage = triage
        self.silences = silences
        self.manual_blocks = incidents.manual_blocks
        self.builder = builder
        self.feedback = incidents.feedback
        self._process = process
        self._backend = backend
        self._tracker = incidents.tracker

    def is_healthy(self) -> bool:
        return self._process.is_healthy()

    def is_ready(self) -> bool:
        return self.is_healthy() and self._process.is_ready

    def get_status(self) -> Status:
        return self._process.get_status()

    def reset_feedback(self) -> None:
        self.feedback.save_reset()
        self._backend.scheduler.submit_call(self.feedback.classifier.replace_examples).result()

    def get_home_networks(self) -> list[Network]:
        return self._history_service.home_networks

    def get_known_classes(self) -> list[str]:
        algorithms = [actor.algorithm for actor in self._backend.algorithms.actors]
        return [name for algorithm in algorithms for name in (*algorithm.alerts, *algorithm.reports)]

    async def get_verdict(self, subject: Network) -> Verdict | None:
        details = await self.get_source_details(subject, include_evidence=False)
        return details.verdict if details else None

    async def get_source_details(
        self, subject: Network, *, include_evidence: bool = True
    ) -> SourceDetails | None:
        details = await self._backend.lookup.get_source_details(subject, include_evidence=include_evidence)
        if details:
            [verdict] = await anyio.to_thread.run_sync(self._annotate_verdicts, [details.verdict])
            return replace(details, verdict=verdict)
        find_details = partial(self._find_group_or_target, subject)
        return await await_future(self._backend.scheduler.submit_call(find_details))

    async def list_sources(self, label: str | None, offset: int, limit: int) -> tuple[list[Verdict], int]:
        verdicts, total = await self._backend.lookup.list_sources(label, offset, limit)
        return await anyio.to_thread.run_sync(self._annotate_verdicts, verdicts), total

    async def get_summary(self, algorithm: str) -> dict[str, Any] | None:
        return await self._backend.lookup.get_summary(algorithm)

    def _find_group_or_target(self, subject: Network) -> SourceDetails | None:
        name = str(subject.network_address if subject.num_addresses == 1 else subject)
        for incident in self._tracker:
            if incident.finding.subject == name and incident.finding.kind != "source":
                return SourceDetails(self.database.blocks.annotate_verdict(build_incident_verdict(incident)))
        return None

    def _annotate_verdicts(self, verdicts: list[Verdict]) -> list[Verdict]:
        annotated = add_group_incidents(self.database, [self._add_incidents(verdict) for verdict in verdicts])
        return list(map(self.database.blocks.annotate_verdict, annotated))

    def _add_incidents(self, verdict: Verdict) -> Verdict:
        algorithms = self._backend.algorithms
        incidents = self._tracker.find_by_subject(
            verdict["source"], (actor.name for actor in algorithms.actors)
        )
        return self._tracker.settings.geoip.annotate_verdict(
            add_incidents(algorithms.classifiers, verdict, incidents)
        )
