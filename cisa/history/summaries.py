"""Connections grouped by source, host, port or service, and counted over time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import polars as pl

from cisa.addresses import format_address, format_service, get_protocol_name
from cisa.history.filters import STATE_OUTCOMES, match_port_protocols, match_state
from cisa.incidents.verdicts import format_time
from cisa.records import DAY, HOUR, SCTP, SECOND, TCP, UDP

# The keys by which connections can be grouped.
SOURCE = ("src_hi", "src_lo")
HOST = ("dst_hi", "dst_lo")
PORT = ("proto", "dst_port")
SERVICE = (*HOST, *PORT)

STATES = (*STATE_OUTCOMES, "unknown")
MAX_EXAMPLE_SOURCES = 3
MIN_TIMELINE_BUCKETS = 30
MAX_TIMELINE_BUCKETS = 90
_BUCKET_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800)
_BUCKET_WIDTHS = (*(seconds * SECOND for seconds in _BUCKET_SECONDS), HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR)

type Group = dict[str, Any]


class Table(NamedTuple):
    rows: list[Group]
    total_count: int


class Timeline(NamedTuple):
    start_time: int
    bucket_width: int
    buckets: list[dict[str, int]]  # `attempts`, and their number in each of STATES


def add_state_counts(frame: pl.DataFrame) -> pl.DataFrame:
    """Add the column `attempts` and one per state, and clear `dst_port` for protocols without ports."""
    attempts = pl.col("count").cast(pl.Int64)
    return frame.with_columns(
        attempts=attempts,
        dst_port=pl.col("dst_port") * match_port_protocols(),
        **{state: attempts * match_state(state) for state in STATE_OUTCOMES},
    ).with_columns(unknown=pl.col("attempts") - pl.sum_horizontal(*STATE_OUTCOMES))


def match_reached() -> pl.Expr:
    """Match the rows, or the groups, that a target answered or a firewall permitted."""
    return pl.col("accepted") + pl.col("permitted") > 0


def _build_totals() -> list[pl.Expr]:
    return [
        pl.col("attempts", *STATES).sum(),
        pl.col("time").min().alias("first_seen"),
        pl.col("time").max().alias("last_seen"),
    ]


def compute_totals(frame: pl.DataFrame) -> Group:
    """Return the totals of the result of `add_state_counts`."""
    return format_group(frame.select(_build_totals()).row(0, named=True))


def group_connections(frame: pl.DataFrame, keys: Sequence[str], offset: int, limit: int) -> Table:
    """Group the result of `add_state_counts` by `keys`, and return a page of the groups.

    Groups that answered come first, since an analyst must check those. Attempts break ties.
    """
    groups = frame.group_by(keys).agg(_build_totals())
    order = [pl.col("accepted") == 0, pl.col("permitted") == 0, -pl.col("attempts"), *map(pl.col, keys)]
    page = groups.lazy().sort(order).slice(offset, limit).collect()
    # Distinct counts are costly, so they are computed for the page only.
    rows = frame.join(page, on=keys, how="semi")
    for name, counted_keys in (("sources", SOURCE), ("hosts", HOST), ("ports", PORT)):
        if not set(counted_keys) <= set(keys):
            counts = rows.select(*keys, *counted_keys).unique().group_by(keys).len(name)
            page = page.join(counts, on=keys, maintain_order="left")
    if tuple(keys) == SERVICE:
        page = page.join(_list_reached_sources(rows), on=keys, how="left", maintain_order="left")
    return Table([format_group(row) for row in page.iter_rows(named=True)], len(groups))


def _list_reached_sources(frame: pl.DataFrame) -> pl.DataFrame:
    """Return for each service the number of sources that reached it, and the latest few."""
    pairs = frame.filter(match_reached()).group_by(*SERVICE, *SOURCE).agg(pl.col("time").max())
    return (
        pairs.sort("time", *SOURCE, descending=True)
        .group_by(SERVICE)
        .agg(reached_count=pl.len(), reached_by=pl.struct(SOURCE).head(MAX_EXAMPLE_SOURCES))
    )


def format_group(row: Group) -> Group:
    """Convert the stored columns of a group to their public form."""
    group: Group = {}
    if "src_hi" in row:
        group["src_ip"] = format_address(row.pop("src_hi"), row.pop("src_lo"))
    if "dst_hi" in row:
        group["dest_ip"] = format_address(row.pop("dst_hi"), row.pop("dst_lo"))
    if "proto" in row:
        proto = row.pop("proto")
        port = row.pop("dst_port")
        group["service"] = format_service(proto, port)
        group["dest_port"] = port if proto in (TCP, UDP, SCTP) else None
        group["proto"] = get_protocol_name(proto)
    group |= row
    for name in ("first_seen", "last_seen"):
        group[name] = None if row[name] is None else format_time(row[name])
    if "reached_by" in row:
        group["reached_count"] = row["reached_count"] or 0
        group["reached_by"] = [format_address(*source.values()) for source in row["reached_by"] or ()]
    return group


def build_timeline(frame: pl.DataFrame) -> Timeline | None:
    """Count the result of `add_state_counts` in buckets of a round duration. Return None if it is empty."""
    if frame.is_empty():
        return None
    min_time, max_time = frame.select(min=pl.col("time").min(), max=pl.col("time").max()).row(0)
    min_width = (max_time - min_time) // (MAX_TIMELINE_BUCKETS - 1) + 1
    width = next((width for width in _BUCKET_WIDTHS if width >= min_width), (min_width // DAY + 1) * DAY)
    first_time = min(min_time, max_time - (MIN_TIMELINE_BUCKETS - 1) * width)
    start_time = first_time - first_time % width
    indices = (pl.col("time") - start_time) // width
    sums = frame.group_by(index=indices).agg(pl.col("attempts", *STATES).sum())
    buckets = [dict.fromkeys(("attempts", *STATES), 0)] * ((max_time - start_time) // width + 1)
    for row in sums.iter_rows(named=True):
        buckets[row.pop("index")] = row
    return Timeline(start_time, width, buckets)
