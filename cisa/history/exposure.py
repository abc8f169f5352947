"""The services that scanners found open: the stored connections that reached a target during a scan."""

import ipaddress
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from cisa.addresses import Network, is_in_networks, pack_address
from cisa.history.filters import INCIDENT_MARGIN, ConnectionFilter
from cisa.history.queries import SUMMARY_COLUMNS, HistoryQueries
from cisa.history.summaries import SERVICE, SOURCE, add_state_counts
from cisa.incidents.database import Database
from cisa.records import SECOND

MAX_EXPOSURE_ROWS = 200_000
MAX_GROUP_MEMBERS = 200_000  # of all groups together
_IPV4_MAPPED_PREFIX = ipaddress.IPv6Address("::ffff:0:0").packed[:12]
_SCAN_CONDITION = r"class LIKE '%\_scan' ESCAPE '\' AND NOT withdrawn"


class Exposure(NamedTuple):
    # The result of `add_state_counts`, with a row per scanner and service.
    frame: "pl.DataFrame"  # noqa: UP037 - NamedTuple evaluates annotations, which would import polars
    is_truncated: bool  # whether the oldest rows are missing
    compute_time: int


class _Scan(NamedTuple):
    subject: str
    first_seen: int
    last_seen: int


def _read_scans(database: Database) -> list[_Scan]:
    """Return the time range of each scan incident, once for each member of a group."""
    source_query = (
        f"SELECT subject, first_seen, last_seen FROM incidents WHERE {_SCAN_CONDITION} AND NOT is_group"
    )
    group_query = (
        f"SELECT rowid, body FROM incidents WHERE {_SCAN_CONDITION} AND is_group ORDER BY last_seen DESC"
    )
    with database.open_connection() as connection:
        scans = list(map(_Scan._make, connection.execute(source_query)))
        max_count = len(scans) + MAX_GROUP_MEMBERS
        for row_id, body in connection.execute(group_query):
            if incident := database.decode_row("incidents", row_id, body):
                finding = incident.finding
                scans += [_Scan(member, finding.first_seen, finding.last_seen) for member in finding.members]
            if len(scans) >= max_count:
                break
    return scans


def _build_scan_frame(scans: Sequence[_Scan]) -> pl.DataFrame:
    packed = (pack_address(scan.subject.partition("/")[0]) for scan in scans)
    data = b"".join(address if len(address) == 16 else _IPV4_MAPPED_PREFIX + address for address in packed)
    words = np.frombuffer(data, ">i8").astype(np.int64)
    return pl.DataFrame(
        {
            "src_hi": words[0::2].copy(),
            "src_lo": words[1::2].copy(),
            "is_prefix": np.array([scan.subject.endswith("/64") for scan in scans], np.bool_),
            "scan_start": np.array([scan.first_seen for scan in scans], np.int64),
            "scan_end": np.array([scan.last_seen + INCIDENT_MARGIN for scan in scans], np.int64),
        }
    )


def _select_scan_rows(frame: pl.DataFrame, scans: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `frame` whose source was scanning at their time."""
    frame = frame.with_row_index()
    parts = [
        frame.join(scans.filter(~pl.col("is_prefix")), on=SOURCE),
        frame.join(scans.filter("is_prefix").drop("src_lo"), on="src_hi"),
    ]
    matches = pl.concat(parts).filter(pl.col("time").is_between("scan_start", "scan_end"))
    return matches.unique("index").select(SUMMARY_COLUMNS)


def _merge_rows(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Keep one row per scanner, service and outcome, with the latest time and the total count."""
    return (
        pl.concat(frames)
        .group_by(*SERVICE, *SOURCE, "outcome")
        .agg(pl.col("time").max(), pl.col("marks").first(), pl.col("count").sum())
        .select(SUMMARY_COLUMNS)
    )


def _drop_outbound(frame: pl.DataFrame, home_networks: Sequence[Network]) -> pl.DataFrame:
    """Remove the rows from a home address to an outside one, whose services are not the site's."""
    is_from_home = is_in_networks(home_networks, frame["src_hi"].to_numpy(), frame["src_lo"].to_numpy())
    is_to_home = is_in_networks(home_networks, frame["dst_hi"].to_numpy(), frame["dst_lo"].to_numpy())
    return frame.filter(is_to_home | ~is_from_home)


def compute_exposure(
    queries: HistoryQueries, database: Database, home_networks: Sequence[Network]
) -> Exposure:
    """Join the scan incidents with the history, one segment at a time. This reads all that they overlap."""
    compute_time = int(time.time() * SECOND)
    scans = _build_scan_frame(_read_scans(database))
    since, until = scans.select(pl.col("scan_start").min(), pl.col("scan_end").max()).row(0)
    words = scans.select(pl.when(pl.col("src_hi") == 0).then("src_lo").otherwise("src_hi")).to_series()
    criteria = ConnectionFilter(
        state="reached", since=since or 0, until=until or 0, source_words=frozenset(words)
    )
    frames: list[pl.DataFrame] = []
    is_truncated = False
    for frame in queries.iter_frames(criteria, SUMMARY_COLUMNS):
        frames = [_merge_rows([*frames, _drop_outbound(_select_scan_rows(frame, scans), home_networks)])]
        if is_truncated := len(frames[0]) > MAX_EXPOSURE_ROWS:
            break
    return Exposure(
        add_state_counts(frames[0].top_k(MAX_EXPOSURE_ROWS, by="time")), is_truncated, compute_time
    )
