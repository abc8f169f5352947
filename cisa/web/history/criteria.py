"""Parsing of the request parameters that select stored connections."""

import ipaddress
from dataclasses import replace
from datetime import datetime

from starlette.exceptions import HTTPException
from starlette.requests import Request

from cisa.addresses import Network, get_protocol_name
from cisa.history.filters import FILTER_STATES, INCIDENT_MARGIN, ConnectionFilter
from cisa.history.queries import MAX_SUMMARY_ROWS, HistoryQueries
from cisa.incidents import search
from cisa.incidents.verdicts import Verdict
from cisa.records import PROTOCOL_NAMES
from cisa.web import parameters
from cisa.web.view import View

TIME_PARAMETERS = ("since", "until")
FILTER_PARAMETERS = ("src_ip", "dest_ip", "dest_port", "proto", "outcome", *TIME_PARAMETERS, "incident")
DISABLED_MESSAGE = "the connection history is off: see [history] and memory_mb in the configuration"

_PROTOCOL_NUMBERS = {get_protocol_name(proto): proto for proto in range(256)}


def get_queries(view: View) -> HistoryQueries:
    if view.history is None:
        raise HTTPException(404, DISABLED_MESSAGE)
    return view.history


def format_network(network: Network) -> str:
    return str(network.network_address if network.num_addresses == 1 else network)


def parse_paging(request: Request, default_limit: int) -> tuple[int, int]:
    """Return `offset` and `limit`. Older connections are reached with `until`, or by an export."""
    offset = parameters.parse_integer(request, "offset", 0, MAX_SUMMARY_ROWS)
    return offset, parameters.parse_paging(request, default_limit)[1]


def parse_time_range(request: Request) -> ConnectionFilter:
    return ConnectionFilter(
        since=parameters.parse_time(request, "since"), until=parameters.parse_time(request, "until")
    )


def parse_filter(request: Request, view: View) -> ConnectionFilter:
    """Parse FILTER_PARAMETERS. `incident` supplies the defaults for the addresses and the time range."""
    criteria = ConnectionFilter()
    if incident_id := parameters.parse_text(request, "incident"):
        incident = search.get_incident(view.database, incident_id)
        if incident is None:
            raise HTTPException(404, f"incident: no such incident: {incident_id!r}")
        criteria = build_incident_filter(incident)
    time_range = parse_time_range(request)
    has_port = bool(request.query_params.get("dest_port"))
    return ConnectionFilter(
        sources=_parse_networks(request, "src_ip") or criteria.sources,
        targets=_parse_networks(request, "dest_ip") or criteria.targets,
        dest_port=parameters.parse_integer(request, "dest_port", 0, 65535) if has_port else None,
        proto=_parse_protocol(request),
        state=parameters.parse_choice(request, "outcome", FILTER_STATES),
        since=criteria.since if time_range.since is None else time_range.since,
        until=criteria.until if time_range.until is None else time_range.until,
    )


def build_subject_filter(verdict: Verdict) -> ConnectionFilter:
    """Select the connections of a source or of a group's members, or those to a target."""
    subjects = verdict.get("members") if verdict.get("kind") == "group" else None
    networks = tuple(
        ipaddress.ip_network(subject, strict=False) for subject in subjects or [verdict["source"]]
    )
    if verdict.get("kind") == "target":
        return ConnectionFilter(targets=networks)
    return ConnectionFilter(sources=networks)


def build_incident_filter(incident: Verdict) -> ConnectionFilter:
    return replace(
        build_subject_filter(incident),
        since=parameters.to_microseconds(datetime.fromisoformat(incident["first_seen"])),
        until=parameters.to_microseconds(datetime.fromisoformat(incident["last_seen"])) + INCIDENT_MARGIN,
    )


def _parse_networks(request: Request, name: str) -> tuple[Network, ...]:
    text = parameters.parse_text(request, name)
    return (parameters.parse_subject(text, name),) if text else ()


def _parse_protocol(request: Request) -> int | None:
    text = parameters.parse_text(request, "proto").lower()
    if text and text not in _PROTOCOL_NUMBERS:
        names = ", ".join(PROTOCOL_NAMES.values())
        raise HTTPException(400, f"proto: must be {names} or the number of another protocol, got {text!r}")
    return _PROTOCOL_NUMBERS.get(text)
