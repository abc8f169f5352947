"""Recent answered connections of every source, so that a group's incident covers all of its members.

The probe log cannot serve for this: its quotas drop most connections to a popular service such as SSH.
"""

import numpy as np

from cisa.algorithms.campaigns.kernels import get_source_key
from cisa.compiled.kernels import inline, kernel
from cisa.features.sketches import hash_pair
from cisa.records import ICMP, ICMPV6, NO_EVIDENCE, Array, Outcome, Records, Row, take_rows

SET_COUNT = 1 << 14
WAYS = 4  # entries per set; a source maps to one set, and each of its targets to one entry of that

# The field names are stored in checkpoints.
ANSWER = np.dtype(
    [
        ("source_key", "i8"),
        ("dst_hi", "i8"),
        ("dst_lo", "i8"),
        ("time", "i8"),
        ("port", "u2"),
        ("proto", "u1"),
        ("outcome", "u1"),  # 0 in a free entry
    ],
    align=True,
)


@inline
def _get_first_entry(source_key: int) -> int:
    return (hash_pair(0, source_key) & (SET_COUNT - 1)) * WAYS


@kernel
def _store_answers(entries: Array, records: Records) -> None:
    for index in range(len(records)):
        record: Row = records[index]
        is_reached = record.outcome >= Outcome.HALF_OPEN.value or record.outcome == Outcome.PERMITTED
        if not is_reached or record.marks & NO_EVIDENCE:
            continue
        port = 0 if record.proto == ICMP or record.proto == ICMPV6 else np.int64(record.dst_port)
        source_key = get_source_key(record)
        entry = entries[_get_first_entry(source_key) + (hash_pair(int(port), record.dst_lo) & (WAYS - 1))]
        entry.source_key = source_key
        entry.dst_hi = record.dst_hi
        entry.dst_lo = record.dst_lo
        entry.time = record.time
        entry.port = port
        entry.proto = record.proto
        entry.outcome = record.outcome


@kernel
def _remove_answers(entries: Array, source_keys: Array, out_answers: Array) -> int:
    answer_count = 0
    for source_key in source_keys:
        first_entry = _get_first_entry(source_key)
        for index in range(first_entry, first_entry + WAYS):
            if entries[index].outcome and entries[index].source_key == source_key:
                out_answers[answer_count] = entries[index]
                entries[index].outcome = 0
                answer_count += 1
    return answer_count


class AnswerCache:
    """A fixed-size cache in which a new answer overwrites an older one."""

    def __init__(self) -> None:
        self._entries = np.zeros(SET_COUNT * WAYS, ANSWER)

    def add_connections(self, connections: Records) -> None:
        _store_answers(self._entries, connections)

    def pop_answers(self, source_keys: Array) -> Array:
        """Remove and return the answers of the sources with `source_keys`."""
        answers = np.empty(min(WAYS * len(source_keys), len(self._entries)), ANSWER)
        return answers[: _remove_answers(self._entries, source_keys, answers)]

    def save(self) -> dict[str, Array]:
        indices = np.flatnonzero(self._entries["outcome"])
        return {"indices": indices, "entries": take_rows(self._entries, indices)}

    def load(self, state: dict[str, Array]) -> None:
        self._entries[state["indices"]] = state["entries"]
