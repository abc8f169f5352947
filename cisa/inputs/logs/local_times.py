"""Conversion of local times to UTC, by the input's time zone or the one that a line names."""

import functools
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from cisa.inputs.logs.names import AMBIGUOUS_UTC_OFFSET_MINUTES
from cisa.inputs.logs.scanner.timestamps import ZONE_RESOLUTION
from cisa.inputs.logs.scanner.zones import INPUT_ZONE, NAMED_ZONE, compute_zone_code
from cisa.inputs.reader import InputStats
from cisa.records import Array

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MAX_CONSECUTIVE_INTERVALS = 100  # Looking up this many is faster than sorting a batch's times.
# Between them, these have the standard and the daylight saving offset of any zone.
_SEASON_DATES = (datetime(2025, 1, 15), datetime(2025, 7, 15))


@functools.cache
def _load_zone_names() -> dict[int, str]:
    """Map zone codes to the IANA names and the ambiguous abbreviations."""
    return {compute_zone_code(name): name for name in (*available_timezones(), *AMBIGUOUS_UTC_OFFSET_MINUTES)}


def _resolve_zone_name(name: str, input_zone: tzinfo, stats: InputStats) -> tzinfo:
    """Return the zone `name`. `input_zone` selects among the meanings of an ambiguous abbreviation."""
    if name not in AMBIGUOUS_UTC_OFFSET_MINUTES:
        return ZoneInfo(name)
    utc_offsets = [timedelta(minutes=minutes) for minutes in AMBIGUOUS_UTC_OFFSET_MINUTES[name]]
    for date in _SEASON_DATES:
        abbreviation = input_zone.tzname(date) or ""
        utc_offset = input_zone.utcoffset(date)
        # The database gives many zones a number in place of their customary abbreviation.
        if utc_offset in utc_offsets and (abbreviation == name or not abbreviation.isalpha()):
            return timezone(utc_offset)
    zone = timezone(utc_offsets[0])
    stats.add_warning(
        f"the time zone {name} is ambiguous and is read as {zone}; if it is not, set the time zone"
    )
    return zone


def _find_intervals(times: Array) -> tuple[Array, Array]:
    """Return (quarter hours that cover `times`, the index among them of each time)."""
    intervals = times // ZONE_RESOLUTION
    first_interval = intervals.min()
    last_interval = intervals.max()
    if last_interval - first_interval < _MAX_CONSECUTIVE_INTERVALS:
        return np.arange(first_interval, last_interval + 1), intervals - first_interval
    return np.unique(intervals, return_inverse=True)


def _subtract_utc_offsets(times: Array, mask: Array, zone: tzinfo) -> None:
    """Convert `times[mask]` from `zone` to UTC in place, with one lookup per quarter hour."""
    fixed_offset = zone.utcoffset(None)
    if fixed_offset is not None:
        if fixed_offset:
            times[mask] -= fixed_offset // _MICROSECOND
        return
    intervals, interval_indices = _find_intervals(times[mask])
    utc_offsets = []
    for interval in intervals.tolist():
        interval_start = _EPOCH + timedelta(microseconds=interval * ZONE_RESOLUTION)
        utc_offset = zone.utcoffset(interval_start) or timedelta()
        utc_offsets.append(utc_offset // _MICROSECOND)
    times[mask] -= np.array(utc_offsets, np.int64)[interval_indices]


def convert_to_utc(times: Array, zone_codes: Array, input_zone: tzinfo, stats: InputStats) -> None:
    """Convert each of `times` in place from the zone in `zone_codes`. Add warnings to `stats`."""
    input_zone_mask = zone_codes == INPUT_ZONE
    named_mask = zone_codes >= NAMED_ZONE
    if named_mask.any():
        zone_names = _load_zone_names()
        for zone_code in sorted(zone_names.keys() & np.unique(zone_codes[named_mask]).tolist()):
            mask = zone_codes == zone_code
            _subtract_utc_offsets(times, mask, _resolve_zone_name(zone_names[zone_code], input_zone, stats))
            named_mask &= ~mask
        if named_mask.any():
            stats.add_warning(f"some lines name an unknown time zone, so {input_zone} is used for them")
            input_zone_mask |= named_mask
    if input_zone_mask.any():
        _subtract_utc_offsets(times, input_zone_mask, input_zone)
