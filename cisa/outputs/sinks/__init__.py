"""Alert sinks: the EVE file, and the webhook, syslog and Apprise sinks of the configuration."""

from collections.abc import Sequence
from functools import partial

from cisa import config
from cisa.errors import CisaError
from cisa.incidents.database import Alert, Database
from cisa.incidents.incident import SEVERITIES, Incident
from cisa.outputs.delivery import BlockWaiter, Delivery
from cisa.outputs.sinks import bodies
from cisa.outputs.sinks.eve import EveFile
from cisa.outputs.sinks.notifier import Notifier
from cisa.outputs.sinks.syslog import Syslog
from cisa.outputs.sinks.webhook import Webhook

MAX_EARLIER_STATES = 100  # of one incident


def _get_default_name(entry: config.Sink) -> str:
    if entry.webhook is not None:
        return "webhook" if entry.format == "eve" else entry.format
    return "apprise" if entry.syslog is None else "syslog"


def _create_sink(name: str, entry: config.Sink, database: Database) -> Notifier | Syslog | Webhook:
    if entry.apprise is not None:
        return Notifier(name, entry.apprise)
    if entry.syslog is not None:
        return Syslog(name, entry)

    def read_earlier_states(alert: Alert) -> list[Incident]:
        states = database.read_alerted_states(alert.incident.id, MAX_EARLIER_STATES, alert.sequence_number)
        return [state for state in states if state.rank[0] >= SEVERITIES.index(entry.min_severity)]

    builders: dict[str, bodies.BodyBuilder] = {
        "eve": bodies.build_eve_body,
        "text": bodies.build_text_body,
        "splunk_hec": bodies.build_splunk_body,
        "alertmanager": partial(bodies.build_alertmanager_body, read_earlier_states),
    }
    return Webhook(name, entry, builders[entry.format])


def create_deliveries(
    entries: Sequence[config.Sink], database: Database, wait_for_blocks: BlockWaiter | None = None
) -> list[Delivery]:
    """Create a `Delivery` for each `[[sinks]]` table. Raise `CisaError` that names an invalid key."""
    deliveries = []
    used_names = {EveFile.name}
    for index, entry in enumerate(entries):
        name = entry.name or _get_default_name(entry)
        if name in used_names:  # each sink's cursor is stored under its name
            raise CisaError(f"sinks[{index}].name: {name!r} is used by another sink; names must be unique")
        used_names.add(name)
        try:
            sink = _create_sink(name, entry, database)
        except (CisaError, OSError) as error:
            raise CisaError(f"sinks[{index}].{error}") from None
        delivery = Delivery(
            sink,
            database,
            batch_size=sink.batch_size,
            min_severity=entry.min_severity,
            max_age_seconds=entry.give_up_hours * 3600,
            events=entry.get_events(),
            wait_for_blocks=wait_for_blocks,
        )
        deliveries.append(delivery)
    return deliveries
