"""Silences: suppression rules that an analyst adds at run time, with a reason and an expiry."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from threading import Event, Lock

import msgspec
from msgspec.structs import replace

from cisa.config import Suppress
from cisa.errors import CisaError, NotFoundError
from cisa.incidents import search
from cisa.incidents.audit import Action, record_action, validate_reason
from cisa.incidents.database import Database
from cisa.incidents.incident import Incident
from cisa.incidents.schema import is_migrated
from cisa.incidents.search import Search
from cisa.incidents.suppression import Suppressions, format_scope
from cisa.incidents.tracker import IncidentTracker
from cisa.incidents.verdicts import format_seconds

log = logging.getLogger(__name__)

MAX_SILENCES = 500
MAX_SCOPE_VALUES = 100  # per silence
MAX_DURATION_DAYS = 366
EXPIRY_INTERVAL_SECONDS = 1.0
_SECONDS_PER_DAY = 86400


class Silence(msgspec.Struct, frozen=True):
    """The field names are stored in the table `silences`."""

    id: int
    rule: Suppress
    created: float  # seconds since the epoch
    expires: float
    author: str

    @property
    def label(self) -> str:
        """The value of `suppressed` in the incidents that it matches."""
        return f"{self.rule.reason} (silence:{self.id})"


class Silences:
    """The stored silences. Any thread but the tracker's may call the methods."""

    def __init__(
        self,
        database: Database,
        tracker: IncidentTracker,
        run_in_tracker_thread: Callable[[Callable[[], None]], None],
    ) -> None:
        """Give `tracker`, which must not be running yet, the stored silences.

        `run_in_tracker_thread` returns once its argument has run and the resulting messages are delivered.
        """
        self._database = database
        self._tracker = tracker
        self._run_in_tracker_thread = run_in_tracker_thread
        self._lock = Lock()  # serializes the changes
        self._silences = _load_silences(database)  # replaced, never modified
        self._unsaved_expiries: list[Silence] = []
        now = time.time()
        tracker.apply_silences(
            _build_suppressions(silence for silence in self._silences if silence.expires > now)
        )

    def list_silences(self) -> list[Silence]:
        """Return the silences that are in force, newest first."""
        return self._silences[::-1]

    def add_silence(self, actor: str, rule: Suppress, expiry_time: float) -> tuple[Silence, int]:
        """Store and apply a silence. Return it, and the number of existing incidents that it suppressed."""
        now = time.time()
        rule = replace(rule, reason=validate_reason(rule.reason))
        _validate_limits(rule, expiry_time, now)
        with self._lock:
            if len(self._silences) >= MAX_SILENCES:
                raise CisaError(f"the maximum of {MAX_SILENCES} silences are in force; remove one first")
            with self._database.open_connection() as connection:
                silence_id = connection.execute("INSERT INTO silences DEFAULT VALUES").lastrowid or 0
                silence = Silence(silence_id, rule, now, expiry_time, actor)
                body = msgspec.json.encode(silence).decode()
                connection.execute("UPDATE silences SET body = ? WHERE id = ?", [body, silence_id])
                _record_action(connection, actor, "add_silence", silence)
            self._replace_silences([*self._silences, silence])
            matcher = Suppressions([rule])
            incident_count = self._reevaluate_incidents(
                _build_candidate_searches(rule),
                lambda incident: not incident.suppressed and bool(matcher.find_reason(incident.finding)),
            )
        return silence, incident_count

    def remove_silence(self, actor: str, silence_id: int) -> tuple[Silence, int]:
        """Undo a silence. Return it, and the number of incidents that it had suppressed."""
        with self._lock:
            silence = next((silence for silence in self._silences if silence.id == silence_id), None)
            if silence is None:
                raise NotFoundError(f"no such silence: {silence_id}")
            self._delete_row(actor, "remove_silence", silence)
            return silence, self._end_silence(silence, includes_closed=True)

    def run(self, stop_event: Event) -> None:
        """Call `expire_silences` periodically, until `stop_event` is set."""
        failure_count = 0
        while not stop_event.wait(EXPIRY_INTERVAL_SECONDS):
            try:
                self.expire_silences(time.time())
            except (sqlite3.Error, TimeoutError) as error:
                failure_count += 1
                if failure_count.bit_count() == 1:  # log only at powers of two
                    log.warning("cannot complete the expiry of a silence: %r", error)

    def expire_silences(self, now: float) -> None:
        """End the expired silences. Incidents that closed during a silence stay suppressed."""
        with self._lock:
            for silence in self._silences:
                if silence.expires <= now:
                    self._unsaved_expiries.append(silence)
                    self._end_silence(silence, includes_closed=False)
            while self._unsaved_expiries:
                self._delete_row("daemon", "expire_silence", self._unsaved_expiries[0])
                del self._unsaved_expiries[0]

    def _end_silence(self, silence: Silence, *, includes_closed: bool) -> int:
        self._replace_silences([other for other in self._silences if other is not silence])
        return self._reevaluate_incidents(
            [Search(f"(silence:{silence.id})", status="suppressed")],
            lambda incident: incident.suppressed == silence.label and (incident.is_open or includes_closed),
        )

    def _delete_row(self, actor: str, action: Action, silence: Silence) -> None:
        with self._database.open_connection() as connection:
            connection.execute("DELETE FROM silences WHERE id = ?", [silence.id])
            _record_action(connection, actor, action, silence)

    def _replace_silences(self, silences: list[Silence]) -> None:
        self._silences = silences
        self._run_in_tracker_thread(partial(self._tracker.apply_silences, _build_suppressions(silences)))

    def _reevaluate_incidents(self, searches: list[Search], is_affected: Callable[[Incident], bool]) -> int:
        """Have the tracker evaluate the stored incidents that `is_affected` selects. Return their number.

        The tracker gets one batch at a time, so that detection continues in between.
        """
        with suppress(OSError):
            self._database.flush()
        incident_count = 0
        for batch in search.iter_stored_batches(self._database, searches):
            affected = [
                incident for incident in batch if incident.withdrawn is None and is_affected(incident)
            ]
            if affected:
                self._run_in_tracker_thread(partial(self._tracker.reevaluate_suppression, affected))
                incident_count += len(affected)
        with suppress(OSError):
            self._database.flush()
        return incident_count


def _validate_limits(rule: Suppress, expiry_time: float, now: float) -> None:
    value_count = len(rule.sources + rule.targets + rule.ports + rule.classes)
    if value_count > MAX_SCOPE_VALUES:
        raise CisaError(
            f"sources, targets, ports and classes must have at most {MAX_SCOPE_VALUES} values, "
            f"got {value_count}"
        )
    if not now < expiry_time <= now + MAX_DURATION_DAYS * _SECONDS_PER_DAY:
        raise CisaError(
            f"expires: must be within the next {MAX_DURATION_DAYS} days, got {format_seconds(expiry_time)}"
        )


def _build_suppressions(silences: Iterable[Silence]) -> Suppressions:
    return Suppressions([replace(silence.rule, reason=silence.label) for silence in silences])


def _build_candidate_searches(rule: Suppress) -> list[Search]:
    """Build indexed searches that together find every incident that `rule` can match."""
    if rule.sources:
        return [Search(f"source:{source}") for source in rule.sources]
    if rule.targets:
        return [Search(f"target:{target}") for target in rule.targets]
    return [Search(label=label) for label in rule.classes] or [Search()]


def _record_action(connection: sqlite3.Connection, actor: str, action: Action, silence: Silence) -> None:
    until_text = f", until {format_seconds(silence.expires)[:19]}Z" if action == "add_silence" else ""
    record_action(connection, actor, action, format_scope(silence.rule), silence.label + until_text)


def _load_silences(database: Database) -> list[Silence]:
    silences = []
    with database.open_connection() as connection:
        rows = (
            connection.execute("SELECT id, body FROM silences ORDER BY id") if is_migrated(connection) else ()
        )
        for silence_id, body in rows:
            try:
                silences.append(msgspec.json.decode(body, type=Silence))
            except (msgspec.DecodeError, TypeError) as error:
                log.warning("silence %d is corrupt, and is ignored: %s", silence_id, error)
    return silences
