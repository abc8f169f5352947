"""The `cisa status` command."""

from collections.abc import Iterator
from typing import Any

from cisa.cli.client import DaemonAddress, TokenFile, fetch_json
from cisa.cli.options import AsJson, ConfigFile
from cisa.cli.printing import print_json_lines, print_table
lazy from cisa.algorithms.formatting import format_duration

_INPUT_HEADER = ("INPUT", "RECEIVED", "PROCESSED", "SHED", "REJECTED", "LAST RECORD")
_SENDER_HEADER = ("SENDER", "INPUT", "CLOCK SKEW", "TIMELINE")
_ALGORITHM_HEADER = ("ALGORITHM", "STATE", "FAILURES", "STALLS", "LAST FAULT")
_MEMBER_HEADER = (
    "MEMBER",
    "ROLE",
    "PARTITIONS",
    "STATE",
    "DEGRADATION",
    "CONNECTIONS",
    "BACKLOG",
    "LOST",
    "REJECTED",
)


def show_status(
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Show the status of a running daemon."""
    status = fetch_json("/api/status", config_file, listen, token_file)
    if as_json:
        print_json_lines([status])
        return
    _print_summary(status)
    print()
    print_table(_INPUT_HEADER, map(_format_input_row, status["inputs"]))
    if sender_rows := list(_iter_sender_rows(status["inputs"])):
        print()
        print_table(_SENDER_HEADER, sender_rows)
    print()
    print_table(_ALGORITHM_HEADER, map(_format_algorithm_row, status["algorithms"]))
    if status["members"]:
        print()
        print_table(_MEMBER_HEADER, map(_format_member_row, status["members"]))
    for warning in _iter_warnings(status):
        print(f"Warning: {warning}")


def _print_summary(status: dict[str, Any]) -> None:
    precision = status["degradation_name"].replace("_", " ")
    degradation_level = status["degradation"]
    incident_counts = dict(reversed(status["open_incidents"].items()))  # most severe first
    level_counts = {f"at level {level}": count for level, count in enumerate(status["sources_by_level"])}
    print(f"cisa {status['version']}, up {format_duration(status['uptime_seconds'])}")
    print(f"Precision:       {precision} (level {degradation_level} of 5), lag {status['lag_seconds']:.2f} s")
    print(f"Open incidents:  {_format_counts(incident_counts)}")
    print(f"Sources:         {_format_counts(status['sources_by_class'])}")
    print(f"Levels:          {_format_counts(level_counts)}")
    print(f"History:         {_format_history(status.get('history'))}")
    print(f"Evicted:         {_format_counts(status['evictions'])}")


def _iter_warnings(status: dict[str, Any]) -> Iterator[str]:
    yield from status["warnings"]
    for input_status in status["inputs"]:
        for warning in input_status["warnings"]:
            yield f"{input_status['name']}: {warning}"
    sink_failures = {sink["name"]: sink["failures"] for sink in status["sinks"]}
    for name, count in (status["storage_failures"] | sink_failures).items():
        if count:
            yield f"{count:,} writes to {name} failed"
    if status["damaged_files"]:
        yield "a damaged state file was quarantined at start"


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def _format_history(history: dict[str, Any] | None) -> str:
    if not history:
        return "off"
    size = f"{history['bytes'] / 2**20:,.0f} of {history['max_bytes'] / 2**20:,.0f} MiB"
    return f"{history['connections']:,} connections in {size}; shed: {_format_counts(history['shed'])}"


def _format_input_row(input_status: dict[str, Any]) -> tuple[str, ...]:
    shed_count = sum(sum(counts.values()) for counts in input_status["shed"].values())
    return (
        input_status["name"],
        f"{input_status['received']:,}",
        f"{input_status['processed']:,}",
        f"{shed_count:,}",
        f"{sum(input_status['rejected'].values()):,}",
        f"{input_status['silent_seconds']:,.0f} s ago" if input_status["received"] else "none yet",
    )


def _iter_sender_rows(inputs: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    """Yield the senders of each input that has several."""
    for input_status in inputs:
        if len(input_status["senders"]) > 1:
            for sender in input_status["senders"]:
                skew = f"{round(sender['skew_seconds']):+,} s"
                yield sender["name"], input_status["name"], skew, str(sender["timeline"])


def _format_algorithm_row(algorithm: dict[str, Any]) -> tuple[object, ...]:
    return (
        algorithm["name"],
        "running" if algorithm["running"] else "disabled",
        algorithm["failures"],
        algorithm["stalls"],
        algorithm["last_failure"],
    )


def _format_member_row(member: dict[str, Any]) -> tuple[str, ...]:
    return (
        member["name"],
        member["role"],
        member["partitions"],
        "connected" if member["connected"] else "away",
        str(member["degradation"]),
        f"{member['connections']:,}",
        f"{member['backlog_bytes'] / 2**20:,.1f} MiB",
        f"{sum(member['lost'].values()):,}",
        f"{sum(member['rejected'].values()):,}",
    )
