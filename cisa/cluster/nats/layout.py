"""The names of streams, subjects and shards, and the assignment of partitions to a worker."""

import re
from dataclasses import dataclass

from cisa.bus.partitions import PARTITION_COUNT

ALL_PARTITIONS = (1 << PARTITION_COUNT) - 1

CONNECTIONS_STREAM = "cisa-connections"
FINDINGS_STREAM = "cisa-findings"

FINDINGS_SUBJECT = "cisa.findings"
PRIORITY_BOOST_SUBJECT = "cisa.attention"
SIGNALS_SUBJECT = "cisa.signals"
UPDATES_SUBJECT = "cisa.updates"

# The shards that are not partitions.
SHARED = "shared"
CONSOLE = "console"

HISTORY = "history"  # the console's consumer of connections; its permissions name it


def get_connections_subject(partition: int | str) -> str:
    return f"cisa.connections.{partition}"


def get_status_subject(role: str) -> str:
    return f"cisa.status.{role}"


def get_request_subject(shard: str) -> str:
    """Return the subject on which the owner of `shard` replies: a partition number, `SHARED` or `CONSOLE`."""
    return f"cisa.ask.{shard}"


def get_partitions(mask: int) -> list[int]:
    return [partition for partition in range(PARTITION_COUNT) if mask >> partition & 1]


def format_partitions(mask: int) -> str:
    """Format `mask` as a list of ranges, such as "0,4-6"."""
    ranges = []
    for run in re.finditer("1+", f"{mask:b}"[::-1]):
        first = run.start()
        last = run.end() - 1
        ranges.append(str(first) if first == last else f"{first}-{last}")
    return ",".join(ranges)


def _parse_partitions(text: str) -> int:
    """Return the mask for a list of ranges, or 0 for "none"."""
    if text.strip() == "none":
        return 0
    mask = 0
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,2})\s*(?:-\s*([0-9]{1,2})\s*)?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < PARTITION_COUNT:
            raise ValueError(
                f"partitions must be numbers from 0 to {PARTITION_COUNT - 1}, like 0-7 or 0,4-6, "
                f"or none; got {text!r}"
            )
        for partition in range(int(match[1]), int(match[2] or match[1]) + 1):
            mask |= 1 << partition
    return mask


@dataclass(frozen=True)
class PartitionAssignment:
    mask: int  # a bit per partition
    shared: bool  # whether it runs the algorithms that are keyed by target or globally

    @classmethod
    def from_options(cls, partitions: str | None, shared: bool | None) -> PartitionAssignment:
        """Parse `--partitions` and `--shared`.

        By default the owner of partition 0 runs the shared algorithms, so that some worker does.
        """
        mask = ALL_PARTITIONS if partitions is None else _parse_partitions(partitions)
        if shared is None:
            shared = bool(mask & 1) or not mask
        if not mask and not shared:
            raise ValueError("a worker without partitions has to run the shared algorithms")
        return cls(mask, shared)

    @property
    def partitions(self) -> list[int]:
        return get_partitions(self.mask)

    @property
    def shards(self) -> list[str]:
        shards = [str(partition) for partition in self.partitions]
        if self.shared:
            shards.append(SHARED)
        return shards

    def __str__(self) -> str:
        ranges = format_partitions(self.mask)
        if not self.shared:
            return ranges
        return f"{ranges},{SHARED}" if ranges else SHARED
