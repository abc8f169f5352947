"""Everything downstream of the topic `Finding`: the tracker, the database, the sinks and the responder."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from threading import Event

from msgspec.structs import replace

from cisa.bus.local import Bus
from cisa.config import Config
from cisa.daemon.state.directory import StateDirectory
from cisa.daemon.state.disk_reserve import DiskReserve
from cisa.incidents.database import Database
from cisa.incidents.feedback.classifier import FeedbackClassifier
from cisa.incidents.feedback.service import FeedbackService
from cisa.incidents.incident import SCANS, Change, Incident
from cisa.incidents.resolutions import IncidentResolved
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.monitoring.status import SinkStatus, Status
from cisa.outputs.delivery import Delivery
from cisa.outputs.response.events import record_block_events
from cisa.outputs.response.manual import ManualBlocks
from cisa.outputs.response.responder import Responder
from cisa.outputs.sinks import create_deliveries
from cisa.outputs.sinks.eve import EveFile

log = logging.getLogger(__name__)


class IncidentService:
    def __init__(self, config: Config, directory: StateDirectory, bus: Bus) -> None:
        self._directory = directory
        overflow_path = directory.database_path.with_name("overflow.db")
        sink_events = {event for entry in config.sinks for event in entry.get_events()}
        self.database = Database(directory.database_path, config.incidents, sink_events)
        self._disk_reserve = DiskReserve(directory.database_path.parent)
        settings = IncidentSettings.from_config(config)
        classifier = FeedbackClassifier()
        self.tracker = IncidentTracker(
            bus, settings, overflow_path, self.database.is_acknowledged, feedback=classifier
        )
        self.feedback = FeedbackService(
            classifier, self.database, directory.feedback_path, self.tracker.is_inside
        )
        bus.subscribe(IncidentResolved, self.feedback.learn_resolution)
        self.tracker.restore_incidents(
            self.database.iter_recent_incidents(), self.database.read_last_change_time()
        )
        self._eve_file = EveFile(directory.eve_path, config.incidents.max_eve_mb)
        self.reopen_eve_file()
        on_blocked = partial(record_block_events, self.database)
        self._responder = Responder(
            config.response, directory.eve_path.parent, self.database.blocks, on_blocked
        )
        self.manual_blocks = ManualBlocks(self._responder, self.database)
        self._log_response_warning()
        wait_for_blocks = self._responder.wait_for_blocks
        self._eve_delivery = Delivery(
            self._eve_file, self.database, events=config.incidents.eve_events, wait_for_blocks=wait_for_blocks
        )
        self._deliveries = [
            self._eve_delivery,
            *create_deliveries(config.sinks, self.database, wait_for_blocks),
        ]
        self._opened_counts = Counter(dict.fromkeys((*SCANS, "flood"), 0))
        self._suppressed_count = 0
        for handler in (self.database.record_change, self._responder.record_change, self._count_change):
            subscribe_to_incidents(bus, handler)

    def get_output_loops(self) -> list[Callable[[Event], None]]:
        return [self._responder.run, *(delivery.run for delivery in self._deliveries)]

    def close(self) -> None:
        """Store what is still buffered, in the reserved space if the disk is full."""
        self._disk_reserve.release_space()
        try:
            self.database.flush()
        except OSError as error:
            if lost_count := len(self.database.get_unsaved_incidents()):
                log.error("%s; the last changes of %d incidents are lost", error, lost_count)
        self.database.close()

    def reopen_eve_file(self) -> None:
        try:
            self._eve_file.reopen_file()
        except OSError as error:
            log.warning("cannot reopen %s: %s", self._directory.eve_path, error.strerror)

    def prepare_reload(self, config: Config) -> Callable[[], None]:
        """Validate `config`. Return the call that applies it, for the thread that delivers findings."""
        plan = self._responder.prepare_plan(config.response)
        settings = IncidentSettings.from_config(config)

        def apply_settings() -> None:
            self.database.limits = config.incidents
            self._eve_file.max_size_mb = config.incidents.max_eve_mb
            self._eve_delivery.events = config.incidents.eve_events
            self.tracker.apply_settings(settings)
            self._responder.apply_plan(plan, (incident for incident in self.tracker if incident.is_open))
            self._log_response_warning()

        return apply_settings

    def extend_status(self, status: Status) -> Status:
        """Return `status` with the counters of incidents, sinks and blocks."""
        blocklist = self._responder.blocklist
        plan = self._responder.plan
        warning = plan.format_warning()
        return replace(
            status,
            open_incidents=dict(self.tracker.open_counts),
            incidents_opened=dict(self._opened_counts),
            sinks=[_build_sink_status(delivery) for delivery in self._deliveries],
            storage_failures={
                "incidents": self.database.failure_count + self.tracker.store.failure_count,
                "blocklist": self._responder.failure_count,
                **status.storage_failures,
            },
            incident_changes_lost=self.database.lost_count + self.tracker.evicted_count,
            damaged_files=status.damaged_files
            + self._directory.corrupt_count
            + self.database.quarantined_count,
            warnings=[*status.warnings, warning] if warning else status.warnings,
            blocked=0 if plan.settings.dry_run else len(blocklist.blocks),
            challenges=dict(blocklist.results),
            incidents_suppressed=self._suppressed_count,
        )

    def _log_response_warning(self) -> None:
        if warning := self._responder.plan.format_warning():
            log.warning("%s", warning)

    def _count_change(self, incident: Incident, change: Change) -> None:
        if change == "opened":
            self._opened_counts[incident.finding.label] += 1
            if incident.suppressed:
                self._suppressed_count += 1


def _build_sink_status(delivery: Delivery) -> SinkStatus:
    return SinkStatus(
        name=delivery.sink.name,
        delivered=delivery.delivered_count,
        failures=delivery.failure_count,
        lost=delivery.lost_count,
        pending=delivery.pending_count,
    )
