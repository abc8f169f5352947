"""The interface through which the HTTP layer queries a daemon."""

from typing import Any, Protocol

from cisa.addresses import Network
from cisa.builder.service import ModelBuilder
from cisa.history.queries import HistoryQueries
from cisa.incidents.database import Database
from cisa.incidents.feedback.service import FeedbackService
from cisa.incidents.silences import Silences
from cisa.incidents.source_details import SourceDetails
from cisa.incidents.triage import Triage
from cisa.incidents.verdicts import Verdict
from cisa.monitoring.status import Status
from cisa.outputs.response.manual import ManualBlocks


class View(Protocol):
    database: Database
    triage: Triage
    silences: Silences
    manual_blocks: ManualBlocks
    builder: ModelBuilder
    feedback: FeedbackService
    history: HistoryQueries | None  # None if it is off

    def is_healthy(self) -> bool: ...

    def is_ready(self) -> bool: ...

    def get_status(self) -> Status: ...

    def reset_feedback(self) -> None:
        """Make the feedback classifier discard its examples, and block until it has."""

    def get_home_networks(self) -> list[Network]: ...

    def get_known_classes(self) -> list[str]:
        """Return the incident classes that the running algorithms declare."""

    async def get_verdict(self, subject: Network) -> Verdict | None: ...

    async def get_source_details(self, subject: Network) -> SourceDetails | None:
        """Return the verdict on `subject`, with its targets and its verdict history."""

    async def list_sources(self, label: str | None, offset: int, limit: int) -> tuple[list[Verdict], int]:
        """Return a page of verdicts, most severe first, and the number that match `label`."""

    async def get_summary(self, algorithm: str) -> dict[str, Any] | None: ...
