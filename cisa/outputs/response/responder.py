"""The thread that blocks the sources of incidents and publishes the blocklist."""

import errno
import ipaddress
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Condition, Event, Lock

import msgspec

from cisa.addresses import Network
from cisa.config import Response, parse_networks
from cisa.errors import CisaError
from cisa.files import replace_atomically
from cisa.incidents.blocks import ActiveBlocks, Block
from cisa.incidents.database import Alert
from cisa.incidents.incident import Change, Incident
from cisa.incidents.verdicts import RenderedBlock
from cisa.learning.model.costs import Costs
from cisa.outputs.response import nftables
from cisa.outputs.response.blocklist import Blocklist
from cisa.outputs.response.policy import (
    INSIDE_HOST_CLASSES,
    compute_expected_damage,
    find_priced_classes,
    get_blockable_networks,
    is_blockable,
    load_response_costs,
)
from cisa.outputs.response.protected import discover_protected_networks
from cisa.records import SECOND

log = logging.getLogger(__name__)

VERSION = 2  # version 1 lacks `dry_run`, `exemptions` and manual blocks
CYCLE_INTERVAL_SECONDS = 0.5
PROTECTED_CACHE_SECONDS = 5.0  # after this, the host's addresses and routes are read again
REPUBLISH_INTERVAL_SECONDS = 60.0  # restores the table if the ruleset was flushed
DECISION_TIMEOUT_SECONDS = 2.0  # the longest that a sink waits for a block
_QUEUEING_DELAY_SECONDS = 0.02  # between an alert and the arrival of its incident in the queue
MAX_QUEUED_INCIDENTS = 10_000


class PublishedState(msgspec.Struct):
    """The contents of `blocks.json`."""

    version: int = VERSION
    blocks: dict[str, Block] = msgspec.field(default_factory=dict)
    nftables: bool = False  # whether the nftables table may exist
    file: str | None = None  # the path of the blocklist file
    dry_run: bool = False
    exemptions: dict[str, float] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """A validated `[response]` table."""

    settings: Response
    costs: Costs
    progression_costs: Costs  # for an incident that is a later stage of a progression
    blocklist_path: Path
    priced_classes: list[str]

    def format_warning(self) -> str | None:
        """Return a message if blocking is on but the costs exclude what the user probably expects."""
        if not self.settings.is_active:
            return None
        if not self.priced_classes:
            return (
                "Blocking is on, but nothing is priced above the challenge cost of "
                f"{self.costs.challenge:g}, so nothing is blocked automatically. "
                "Raise a damage cost in the file response.costs."
            )
        if self.settings.costs is None:
            return (
                f"Blocking is on, but nothing is priced except {', '.join(self.priced_classes)}, "
                "so scans are not blocked. Price them in a file, and name it in response.costs."
            )
        return None

    def is_worth_blocking(self, incident: Incident) -> bool:
        costs = self.progression_costs if incident.progression else self.costs
        return compute_expected_damage(incident.finding, costs) > costs.challenge


def _write_atomically(path: Path, data: bytes) -> None:
    with replace_atomically(path) as file:
        file.write(data)


def format_source(source: Network) -> str:
    return str(source.network_address if source.num_addresses == 1 else source)


def _is_dismissed(incident: Incident) -> bool:
    return incident.suppressed is not None or incident.withdrawn is not None


class Responder:
    """The owner of the blocklist. `record_change` queues incidents, and the `run` thread processes them."""

    def __init__(
        self,
        settings: Response,
        state_directory: Path,
        active_blocks: ActiveBlocks | None = None,
        on_blocked: Callable[[list[RenderedBlock]], None] = lambda _blocks: None,
    ) -> None:
        """Restore the blocklist. It is published to `active_blocks`, and `on_blocked` gets each addition."""
        self._active_blocks = active_blocks or ActiveBlocks()
        self._on_blocked = on_blocked
        self._blocklist_lock = Lock()  # held during a cycle or a manual change
        self._cycle_condition = Condition()
        self._last_cycle_time = -math.inf  # when the last finished cycle began
        self._underpriced_ids: set[str] = set()  # incidents whose blocks the current costs do not justify
        self.failure_count = 0
        self.blocklist = Blocklist(settings)
        self._state_directory = state_directory
        self._state_path = state_directory / "blocks.json"
        self._queue: dict[str, Incident] = {}  # the latest version of each, by id
        self._queue_lock = Lock()
        self._handled_times: dict[str, int] = {}  # by incident id: the `last_seen` that last caused a block
        self._protected: list[Network] = []
        self._protected_plan: Plan | None = None  # the plan that `_protected` was computed for
        self._protected_refresh_time = -math.inf
        self._publish_time = -math.inf
        self._published = self._restore_state()
        self._active_blocks.replace_blocks(self._published.blocks, is_dry_run=self._published.dry_run)
        # The incidents that have a block or are being processed. Only their dismissal needs to be queued.
        self._blocking_ids = {block.incident for block in self.blocklist.blocks.values()}
        self.plan = self.prepare_plan(settings)
        try:
            self.run_cycle(time.time())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise CisaError(f"response: {error}") from None
            self.failure_count += 1  # `run` logs the failure and retries

    def prepare_plan(self, settings: Response) -> Plan:
        """Validate `settings` and load their costs. Pass the result to `apply_plan`."""
        costs = load_response_costs(settings.costs, INSIDE_HOST_CLASSES)
        path = Path(settings.file or self._state_directory / "blocklist.txt").absolute()
        if settings.enabled and not path.parent.is_dir():
            raise CisaError(f"response.file: the directory {path.parent} does not exist")
        is_new_path = settings.enabled and settings.file and str(path) != self._published.file
        if is_new_path and path.is_file() and path.stat().st_size:
            raise CisaError(f"response.file: {path} is not empty, and would be overwritten; remove it first")
        return Plan(settings, costs, load_response_costs(settings.costs), path, find_priced_classes(costs))

    def apply_plan(self, plan: Plan, open_incidents: Iterable[Incident]) -> None:
        """Adopt `plan`, and block or unblock `open_incidents` according to its costs."""
        self.plan = plan
        for incident in open_incidents if plan.settings.is_active else ():
            if plan.is_worth_blocking(incident):
                self.record_change(incident, "updated")
            else:
                with self._queue_lock:
                    if incident.id in self._queue or incident.id in self._blocking_ids:
                        self._queue[incident.id] = incident
                        self._underpriced_ids.add(incident.id)

    def add_block(
        self, source: Network, reason: str, minutes: float | None, incident_id: str, *, is_dry_run: bool
    ) -> Block:
        """Add a block for the next cycle to publish, unless `is_dry_run`. Raise `CisaError` if refused."""
        plan = self.plan
        if not plan.settings.is_active:
            raise CisaError("blocking is off: set response.enabled or response.dry_run, and reload")
        if not is_blockable(source):
            raise CisaError(f"source: must be one address or an IPv6 /64, got {str(source)[:100]!r}")
        now = time.time()
        block = Block(now + 60 * (minutes or plan.settings.minutes), incident_id, reason)
        with self._blocklist_lock:
            self._refresh_protected(plan, now)
            self.blocklist.check_manual_block(source, self._protected)
            if not is_dry_run:
                self.blocklist.blocks[source] = block
                self.blocklist.exemptions.pop(source, None)
        return block

    def remove_block(self, source: Network, *, is_dry_run: bool) -> Block:
        """Lift a block for the next cycle to publish, unless `is_dry_run`, and return it."""
        with self._blocklist_lock:
            block = self.blocklist.get_block(source)
            if not is_dry_run:
                self.blocklist.lift_block(source, time.time())
        return block

    def wait_for_blocks(self, alerts: Sequence[Alert]) -> None:
        """Wait for the cycle that decides whether the sources of `alerts` are blocked."""
        plan = self.plan
        if not plan.settings.is_active:
            return
        raised_times = [
            alert.raised_time
            for alert in alerts
            if alert.needs_acknowledgement and plan.is_worth_blocking(alert.incident)
        ]
        if raised_times:
            queued_time = max(raised_times) + _QUEUEING_DELAY_SECONDS
            with self._cycle_condition:
                self._cycle_condition.wait_for(
                    lambda: self._last_cycle_time > queued_time, DECISION_TIMEOUT_SECONDS
                )

    def record_change(self, incident: Incident, change: Change) -> None:
        """Queue `incident` if it can cause or lift a block. A full queue refuses only new blocks."""
        plan = self.plan
        if not plan.settings.is_active or change == "closed":
            return
        if _is_dismissed(incident):
            with self._queue_lock:
                if incident.id in self._queue or incident.id in self._blocking_ids:
                    self._queue[incident.id] = incident
        elif plan.is_worth_blocking(incident):
            with self._queue_lock:
                # The more severe the incident, the more of the queue it may use.
                if (
                    len(self._queue) < MAX_QUEUED_INCIDENTS * (1 + incident.rank[0])
                    or incident.id in self._queue
                ):
                    self._queue[incident.id] = incident
                else:
                    self.blocklist.results["over_rate"] += 1

    def run(self, stop_event: Event) -> None:
        """Call `run_cycle` periodically, and a final time after `stop_event` is set."""
        is_stopping = False
        while not is_stopping:
            is_stopping = stop_event.wait(CYCLE_INTERVAL_SECONDS)
            try:
                self.run_cycle(time.time())
            except OSError as error:
                self.failure_count += 1
                if self.failure_count.bit_count() == 1:  # log only at powers of two
                    log.warning("cannot update the blocklist, and will try again: %s", error)

    def run_cycle(self, now: float) -> None:
        """Expire blocks, process the queued incidents and publish the result."""
        try:
            with self._blocklist_lock:
                self._update_blocklist(now)
        finally:
            with self._cycle_condition:
                self._last_cycle_time = now
                self._cycle_condition.notify_all()

    def _update_blocklist(self, now: float) -> None:
        plan = self.plan  # read once, because another thread may replace it
        self.blocklist.limits = plan.settings
        self.blocklist.expire_blocks(now)
        if not plan.settings.is_active:
            self.blocklist.blocks.clear()
            self.blocklist.exemptions.clear()
            self._handled_times.clear()
            self._queue.clear()
        elif self._needs_protected_refresh(plan, now):
            self._refresh_protected(plan, now)
        if self._queue:
            self._process_queue(now)
        self._publish_blocklist(plan, now)

    def _refresh_protected(self, plan: Plan, now: float) -> None:
        self._protected = discover_protected_networks() + parse_networks(plan.settings.allow)
        self._protected_refresh_time = now
        self._protected_plan = plan
        self.blocklist.remove_protected(self._protected)

    def _needs_protected_refresh(self, plan: Plan, now: float) -> bool:
        if plan is not self._protected_plan:
            return True
        is_stale = not 0 <= now - self._protected_refresh_time < PROTECTED_CACHE_SECONDS
        return is_stale and bool(self._queue or self.blocklist.blocks)

    def _process_queue(self, now: float) -> None:
        """Unblock dismissed and underpriced incidents. Block those with new and recent evidence."""
        with self._queue_lock:
            incidents = self._queue
            self._queue = {}
            underpriced_ids = self._underpriced_ids
            self._underpriced_ids = set()
            self._blocking_ids = incidents.keys() | {
                block.incident for block in self.blocklist.blocks.values()
            }
        dismissed_ids = {
            incident.id
            for incident in incidents.values()
            if _is_dismissed(incident)
            or (incident.id in underpriced_ids and not self.plan.is_worth_blocking(incident))
        }
        for incident_id in dismissed_ids:
            self._handled_times.pop(incident_id, None)  # the same evidence can block again if it is restored
        if dismissed_ids:
            self.blocklist.remove_by_incident(dismissed_ids)

        candidates: dict[Network, str] = {}
        for incident in incidents.values():
            finding = incident.finding
            has_new_evidence = finding.last_seen > self._handled_times.get(incident.id, -1)
            if not has_new_evidence or incident.id in dismissed_ids:
                continue
            if self.blocklist.is_too_old(finding.last_seen / SECOND, now):
                self.blocklist.results["too_old"] += 1
            else:
                candidates |= dict.fromkeys(get_blockable_networks(finding), incident.id)

        results = self.blocklist.block_sources(candidates, self._protected, now)
        for (source, incident_id), result in zip(candidates.items(), results, strict=True):
            finding = incidents[incident_id].finding
            if result in ("blocked", "extended"):
                self._handled_times[incident_id] = finding.last_seen
            if result == "blocked":
                log.info(
                    "%s %s for %s (incident %s)",
                    "would block" if self.blocklist.limits.dry_run else "blocked",
                    format_source(source),
                    finding.label,
                    incident_id,
                )
        while len(self._handled_times) > self.blocklist.limits.max_entries:
            oldest_id = next(iter(self._handled_times))
            del self._handled_times[oldest_id]

    def _publish_blocklist(self, plan: Plan, now: float) -> None:
        """Update nftables, `blocks.json` and the blocklist file if they changed or are due for a refresh."""
        blocks = self.blocklist.blocks
        old = self._published
        new = PublishedState(
            blocks={format_source(source): block for source, block in blocks.items()},
            nftables=plan.settings.is_enforcing and plan.settings.nftables,
            file=str(plan.blocklist_path) if plan.settings.enabled else None,
            dry_run=plan.settings.dry_run,
            exemptions={format_source(source): until for source, until in self.blocklist.exemptions.items()},
        )
        is_recent = 0 <= now - self._publish_time < REPUBLISH_INTERVAL_SECONDS
        if new == old and (is_recent or new == PublishedState()):
            return
        # The firewall is updated first, so that a full disk cannot keep a block in force.
        if new.nftables:
            nftables.install_table({source: block.until - now for source, block in blocks.items()})
            self._announce_blocks(new)
        elif old.nftables:
            nftables.remove_table()
        if old.file and old.file != new.file and Path(old.file).is_file():
            _write_atomically(Path(old.file), b"")
        _write_atomically(self._state_path, msgspec.json.encode(new))
        if new.file:
            sources = () if new.dry_run else new.blocks
            _write_atomically(plan.blocklist_path, "".join(f"{source}\n" for source in sources).encode())
        self._announce_blocks(new)
        self._published = new
        self._publish_time = now

    def _announce_blocks(self, state: PublishedState) -> None:
        if added_blocks := self._active_blocks.replace_blocks(state.blocks, is_dry_run=state.dry_run):
            self._on_blocked(added_blocks)

    def _restore_state(self) -> PublishedState:
        """Load `blocks.json` into the blocklist. Return an empty state if it is missing or unreadable."""
        try:
            state = msgspec.json.decode(self._state_path.read_bytes(), type=PublishedState)
            if not 1 <= state.version <= VERSION:
                raise ValueError(f"expected format version 1 to {VERSION}, got {state.version}")
            blocks = {ipaddress.ip_network(source): block for source, block in state.blocks.items()}
            exemptions = {ipaddress.ip_network(source): until for source, until in state.exemptions.items()}
        except FileNotFoundError:
            return PublishedState()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("%s cannot be read, so earlier blocks are discarded: %s", self._state_path, error)
            return PublishedState()
        self.blocklist.blocks = {source: block for source, block in blocks.items() if is_blockable(source)}
        self.blocklist.exemptions = exemptions
        return state
