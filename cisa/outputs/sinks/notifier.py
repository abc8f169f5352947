"""The sink for chat, mail and pagers, through Apprise. Its URL is a secret, so no message quotes it."""

import logging
from collections.abc import Sequence

lazy import apprise

from cisa.errors import CisaError
from cisa.incidents.database import Alert
from cisa.outputs.sinks.summary import format_description, format_title

_NOTIFY_TYPES = {"high": "failure", "medium": "warning", "low": "info"}
# Apprise passes mentions such as <!channel> and @everyone on to chat services, even from plain text.
_MENTION_ESCAPES = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "@\u200b"})


class Notifier:
    batch_size = 1

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        logging.getLogger("apprise").disabled = True  # its messages can contain tokens and responses
        self._client = apprise.Apprise(
            asset=apprise.AppriseAsset(app_id="CISA", app_desc="CISA", async_mode=False)
        )
        # One service per sink, because a retry would repeat the alert to those that had accepted it.
        if not self._client.add(url.strip()) or len(self._client) != 1:
            raise CisaError(
                "apprise: must be one URL of a service that Apprise supports, such as slack://TOKEN"
            )

    def send_alerts(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            incident = alert.incident
            has_ended = alert.event == "closed" or incident.withdrawn is not None
            result = self._client.notify(
                title=format_title(alert).translate(_MENTION_ESCAPES),
                body=f"{format_description(alert)}\nIncident {incident.id}".translate(_MENTION_ESCAPES),
                notify_type="success" if has_ended else _NOTIFY_TYPES[incident.severity],
                body_format="text",
            )
            if not result:
                raise OSError(
                    "the service did not accept the notification; `apprise -vv -b test URL` shows why"
                )
