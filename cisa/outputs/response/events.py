"""The sinks' event for new blocks."""

import hashlib
import logging
import sqlite3
import time
from collections import defaultdict

from cisa.bus.messages import Finding
from cisa.incidents import search
from cisa.incidents.database import Database
from cisa.incidents.incident import Incident
from cisa.incidents.verdicts import RenderedBlock
from cisa.records import SECOND

log = logging.getLogger(__name__)


def record_block_events(database: Database, blocks: list[RenderedBlock]) -> None:
    """Record one event per incident that has `blocks`, and one per block that has no incident."""
    blocks_by_incident: defaultdict[str | None, list[RenderedBlock]] = defaultdict(list)
    for block in blocks:
        blocks_by_incident[block["incident"]].append(block)
    for incident_id, incident_blocks in blocks_by_incident.items():
        if incident := _find_incident(database, incident_id):
            database.record_blocks(incident, incident_blocks)
        else:
            for block in incident_blocks:
                database.record_blocks(_build_placeholder_incident(block), [block])


def _find_incident(database: Database, incident_id: str | None) -> Incident | None:
    try:
        return search.load_incident(database, incident_id) if incident_id else None
    except sqlite3.Error as error:
        log.warning("cannot read incident %s for its block event: %s", incident_id, error)
        return None


def _build_placeholder_incident(block: RenderedBlock) -> Incident:
    """Describe `block` as an incident that is never stored, so that every event has the same fields."""
    now = int(time.time() * SECOND)
    finding = Finding(
        subject=block["source"],
        label="manual_block" if block["manual"] else "block",
        reason=block["reason"] or "The incident is no longer stored.",
        confidence=1.0,
        first_seen=now,
        last_seen=now,
    )
    incident_id = block["incident"] or hashlib.sha256(f"{block['source']}|{now}".encode()).hexdigest()[:16]
    return Incident(incident_id, "medium", finding, is_open=False)
