"""Connects the actors to a bus. `cisa analyze`, `cisa run` and a cluster's workers all drive this."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from cisa.actors.algorithm_actor import AlgorithmActor, combine_end_events
from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.data_manager import DataManager, FeatureRunner
from cisa.actors.findings import build_findings
from cisa.actors.plugin_features import TimedFeatureRunner
from cisa.actors.publisher import Publisher
from cisa.actors.queries import SourceQueries
from cisa.actors.sources import SourceActors
from cisa.actors.verdict_history import VerdictHistory
from cisa.bus.local import Bus
from cisa.bus.messages import ConnectionEnds, Evidence, Finding, Message, SourcesRemoved, Tick, Update
from cisa.bus.partitions import compute_partitions
from cisa.config import Config
from cisa.inputs.table.ring import EndEvents
from cisa.records import HOUR

type Mailbox = Callable[[Message], None]

MAX_FINDINGS_IN_FLIGHT = 512  # a finding takes about 3 kB, and one `Evidence` can yield 100,000


class _FindingsPending(Message, frozen=True):
    """A reminder to publish more findings. It is delivered after those that were published before it."""


class Pipeline(Publisher):
    """Source actors, the data manager and the algorithm actors. Its output is the topic `Finding`."""

    def __init__(
        self,
        config: Config,
        algorithms: AlgorithmSet | None = None,
        *,
        bus: Bus | None = None,
        mailboxes: Mapping[str, Mailbox] | None = None,
        compute_feature: FeatureRunner | None = None,
        history: VerdictHistory | None = None,
    ) -> None:
        """Subscribe the actors to `bus`.

        An algorithm whose name is not in `mailboxes` runs in the thread that delivers its messages.
        Verdict changes are recorded only if `history` is given.
        """
        super().__init__(Bus() if bus is None else bus, int(config.window_hours * HOUR))
        self.config = config
        self.algorithms = algorithms or AlgorithmSet(config)
        self.algorithm_actors = self.algorithms.actors
        self.classifiers = self.algorithms.classifiers
        self.budget = self.algorithms.budget
        self.sources = SourceActors(
            self.bus, self.classifiers, self.budget.source_capacity, self.window, history
        )
        compute_feature = compute_feature or TimedFeatureRunner(self.algorithms.policy.long_call_timeout)
        self.data_manager = DataManager(
            self.bus,
            self.algorithms.catalogue,
            self.budget,
            self.classifiers.primary.actor.context,
            compute_feature,
        )
        self.queries = SourceQueries(self.sources.table, self.data_manager, self.classifiers, history)
        for actor in self.algorithm_actors:
            mailbox = (mailboxes or {}).get(actor.name, partial(self._handle_inline, actor))
            self.subscribe_actor(actor, mailbox)
        self._pending_findings: deque[Iterator[Finding]] = deque()
        self.bus.subscribe(Evidence, self._enqueue_findings)
        self.bus.subscribe(_FindingsPending, self._publish_findings)

    @property
    def needs_end_events(self) -> int:
        # The history subscribes too, for the volume of sessions.
        is_subscribed = self.bus.has_subscribers(ConnectionEnds)
        return combine_end_events(self.algorithm_actors) or is_subscribed * EndEvents.SESSIONS

    def run_until_idle(self) -> None:
        """Serve every request. With inline algorithms, the result is the same on any machine."""
        self.bus.deliver_messages()
        while self.data_manager.serve_next_batch() or self.sources.send_updates():
            self.bus.deliver_messages()

    def save_sources(self, start: int, count: int) -> dict[str, Any]:
        """Copy the sources in `count` slots from `start`, with their windows."""
        serials = self.sources.table.used_rows["serial"][start : start + count]
        slots = start + np.flatnonzero(serials)
        return {
            "sources": self.sources.table.save_rows(slots),
            **self.data_manager.windows.save_windows(slots),
        }

    def restore_sources(self, saved: dict[str, Any]) -> None:
        """Add the result of `save_sources`. Features and opinions are not stored, so they are recomputed."""
        slots = self.sources.table.restore_rows(saved["sources"])
        partitions = compute_partitions(saved["sources"]["hi"], saved["sources"]["lo"])
        self.data_manager.windows.restore_windows(saved, slots, partitions)
        self.sources.refresh_features(slots[slots >= 0])

    def subscribe_actor(self, actor: AlgorithmActor, mailbox: Mailbox) -> None:
        self.bus.subscribe(Tick, mailbox)
        if actor.algorithm.classes:
            self.bus.subscribe(Update, mailbox, to=actor.name)
            self.bus.subscribe(SourcesRemoved, mailbox)
        for topic in actor.event_topics:
            self.bus.subscribe(topic, mailbox)

    def _handle_inline(self, actor: AlgorithmActor, message: Message) -> None:
        for reply in actor.handle_message(message):
            self.bus.publish(reply)

    def _enqueue_findings(self, evidence: Evidence) -> None:
        self._pending_findings.append(build_findings(self.classifiers, evidence))
        if len(self._pending_findings) == 1:
            self._publish_findings(_FindingsPending())

    def _publish_findings(self, reminder: _FindingsPending) -> None:
        """Publish the next findings in order, so that subscribers release them before more are built."""
        findings = list(islice(self._pending_findings[0], MAX_FINDINGS_IN_FLIGHT))
        for finding in findings:
            self.bus.publish(finding)
        if len(findings) < MAX_FINDINGS_IN_FLIGHT:
            self._pending_findings.popleft()
        if self._pending_findings:
            self.bus.publish(reminder)
