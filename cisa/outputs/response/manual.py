"""Blocks that an analyst adds or lifts. Each takes effect at once, and is recorded in the audit trail."""

import logging
import sqlite3
import time

from cisa.addresses import Network
from cisa.errors import NotFoundError
from cisa.incidents import search
from cisa.incidents.audit import Action, record_action, validate_reason
from cisa.incidents.blocks import render_block
from cisa.incidents.database import Database
from cisa.incidents.verdicts import RenderedBlock
from cisa.outputs.response.responder import Responder, format_source

log = logging.getLogger(__name__)


class ManualBlocks:
    """Any thread may call the methods. They raise `CisaError` if the action is refused."""

    def __init__(self, responder: Responder, database: Database) -> None:
        self.responder = responder
        self._database = database

    def add_block(
        self,
        actor: str,
        source: Network,
        reason: str,
        *,
        minutes: float | None = None,
        incident_id: str = "",
        is_dry_run: bool = False,
    ) -> RenderedBlock:
        """Block `source` for `minutes`, or for `response.minutes`. With `is_dry_run`, only validate."""
        reason = validate_reason(reason)
        if incident_id and search.load_incident(self._database, incident_id) is None:
            raise NotFoundError(f"incident: no such incident: {incident_id[:100]!r}")
        block = self.responder.add_block(source, reason, minutes, incident_id, is_dry_run=is_dry_run)
        is_simulated = is_dry_run or self.responder.plan.settings.dry_run
        rendered = render_block(format_source(source), block, is_dry_run=is_simulated)
        if not is_dry_run:
            self._complete_action(actor, "add_block", rendered, f"{reason}, until {rendered['until'][:19]}Z")
        return rendered

    def remove_block(self, actor: str, source: Network, *, is_dry_run: bool = False) -> RenderedBlock:
        """Lift the block on `source`, and return it. With `is_dry_run`, only validate."""
        block = self.responder.remove_block(source, is_dry_run=is_dry_run)
        is_simulated = is_dry_run or self.responder.plan.settings.dry_run
        rendered = render_block(format_source(source), block, is_dry_run=is_simulated)
        if not is_dry_run:
            self._complete_action(actor, "remove_block", rendered, block.reason or "an automatic block")
        return rendered

    def _complete_action(self, actor: str, action: Action, block: RenderedBlock, detail: str) -> None:
        """Record `action` and publish the blocklist. A full disk must not keep a block from being lifted."""
        if block["dry_run"]:
            detail += " (dry run)"
        log.info("%s %s by %s: %r", action, block["source"], actor, detail)
        try:
            with self._database.open_connection() as connection:
                record_action(connection, actor, action, block["source"], detail, block["incident"])
        except sqlite3.Error as error:
            log.warning("cannot record %s in the audit trail: %s", action, error)
        try:
            self.responder.run_cycle(time.time())
        except OSError as error:
            raise OSError(
                f"the change is accepted, but not applied yet; it will be retried: {error}"
            ) from None
