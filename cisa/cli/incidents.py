"""The `cisa incidents` command."""

import sys
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, Option

from cisa.cli.client import DaemonAddress, TokenFile, iter_pages
from cisa.cli.options import AsJson, ConfigFile
from cisa.cli.printing import format_class, print_json_lines, print_table
lazy from cisa.incidents.verdicts import RenderedIncident

DEFAULT_TABLE_LIMIT = 50
_HEADER = ("ID", "SEVERITY", "STATUS", "SOURCE", "CLASS", "LAST SEEN (UTC)", "REASON")


def list_incidents(
    terms: Annotated[
        list[str] | None,
        Argument(
            metavar="[TERM]...", help="Addresses, prefixes, services like 22/tcp, or words. All must match."
        ),
    ] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="Active at or after this RFC 3339 time.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Active at or before this time.")] = None,
    severity: Annotated[str | None, Option(help="high, medium or low.")] = None,
    label: Annotated[str | None, Option("--class", help="Such as port_scan.")] = None,
    status: Annotated[
        str | None,
        Option(
            help="new (not acknowledged), open, closed, acknowledged, suppressed, withdrawn, "
            "true_positive or false_positive."
        ),
    ] = None,
    sort: Annotated[
        str | None, Option(help="severity, last_seen, first_seen, attempts, source or class; - reverses.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="List at most this many.", show_default="50; with --json, all")
    ] = None,
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Search a running daemon's incidents, as the console does."""
    filters = {
        "q": " ".join(terms or ()),
        "since": since,
        "until": until,
        "severity": severity,
        "class": label,
        "status": status,
        "sort": sort,
    }
    query = urlencode({name: value for name, value in filters.items() if value})

    def iter_incidents(max_count: int) -> Iterator[RenderedIncident]:
        return iter_pages(f"/api/incidents?{query}", max_count, config_file, listen, token_file)

    if as_json:
        print_json_lines(iter_incidents(limit or sys.maxsize))
        return
    row_limit = limit or DEFAULT_TABLE_LIMIT
    incidents = list(iter_incidents(row_limit + 1))
    if not incidents:
        print("No incident matches.")
        return
    print_table(_HEADER, map(_format_row, incidents[:row_limit]))
    if len(incidents) > row_limit:
        print(f"More than {row_limit} incidents match: raise --limit, or use --json.", file=sys.stderr)


def _format_row(incident: RenderedIncident) -> tuple[str, ...]:
    states = [incident["status"], *(state for state in ("acknowledged", "suppressed") if incident.get(state))]
    if "resolution" in incident:
        states.append(incident["resolution"])
    if any(not block["dry_run"] for block in incident.get("blocks", ())):
        states.append("blocked")
    return (
        incident["id"],
        incident["severity"],
        ",".join(states),
        incident["source"],
        format_class(incident),
        incident["last_seen"][:19],
        incident["reason"],
    )
