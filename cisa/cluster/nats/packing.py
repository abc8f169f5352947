"""Splitting a batch of connections by partition, and merging the parts in the original order.

Most bytes of a record are constant within a batch. A part holds one whole record as a template, and of the
others only the byte columns that vary.
"""

import math
from typing import NamedTuple

import numpy as np

from cisa.bus.partitions import PARTITION_COUNT, compute_partition
from cisa.cluster.nats.schema import (
    MALFORMED,
    MAX_BATCH_RECORDS,
    MAX_TIME,
    MIN_TIME,
    BatchPart,
    MessageRejectedError,
)
from cisa.compiled.index import PREFETCH_DISTANCE_ROWS
from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import kernel
from cisa.records import RECORD, Array, Outcome, Records, RecordType, Row

WORDS_PER_RECORD = RECORD.itemsize // 8


class PackedRecords(NamedTuple):
    template: bytes  # the first record of the batch
    columns: bytes  # uint8 offsets of the bytes that vary
    positions: bytes  # uint16 index of each record in the batch
    cells: bytes  # the varying bytes of each record


@kernel
def _scan_records(
    records: Records, words: Array, partitions: Array, counts: Array, varying_bits: Array
) -> None:
    """Fill in each record's partition, the record count per partition, and the bits that vary."""
    for i in range(len(records)):
        record: Row = records[i]
        partitions[i] = compute_partition(record.src_hi, record.src_lo)
        counts[partitions[i]] += 1
        for word in range(WORDS_PER_RECORD):
            varying_bits[word] |= words[i, word] ^ words[0, word]


@kernel
def _scatter_cells(
    rows: Array, partitions: Array, columns: Array, next_indices: Array, positions: Array, cells: Array
) -> None:
    """Copy the varying `columns` of `rows` to `cells`, grouped by partition from `next_indices` on."""
    for i in range(len(rows)):
        index = next_indices[partitions[i]]
        next_indices[partitions[i]] = index + 1
        positions[index] = i
        row = rows[i]
        out = cells[index]
        for column in range(len(columns)):
            out[column] = row[columns[column]]


@kernel
def _expand_cells(
    template: Array, columns: Array, cells: Array, row_indices: Array, words: Array, rows: Array
) -> None:
    """Rebuild the records at `row_indices`. `words` and `rows` are int64 and uint8 views of one array."""
    for i in range(len(row_indices)):
        if i + PREFETCH_DISTANCE_ROWS < len(row_indices):
            prefetch(words, row_indices[i + PREFETCH_DISTANCE_ROWS] * WORDS_PER_RECORD)
        row_words = words[row_indices[i]]
        row = rows[row_indices[i]]
        row_cells = cells[i * len(columns) :]
        for word in range(WORDS_PER_RECORD):
            row_words[word] = template[word]
        for column in range(len(columns)):
            row[columns[column]] = row_cells[column]


@kernel
def _filter_valid_records(records: Records, mask: int, input_id: int) -> int:
    """Move the records that a flow table could have produced to the front, and return their count."""
    valid_count = 0
    for i in range(len(records)):
        record: Row = records[i]
        has_valid_enums = (
            record.outcome <= Outcome.ACCEPTED.value and record.form <= RecordType.UNIDIRECTIONAL_FLOW.value
        )
        has_valid_numbers = (
            MIN_TIME <= record.time <= MAX_TIME and record.count > 0 and math.isfinite(record.duration)
        )
        if (
            has_valid_enums
            and has_valid_numbers
            and mask >> compute_partition(record.src_hi, record.src_lo) & 1
        ):
            record.input = input_id
            if valid_count < i:
                records[valid_count] = record
            valid_count += 1
    return valid_count


def _view_as_words(records: Records) -> Array:
    return records.view(np.int64).reshape(len(records), WORDS_PER_RECORD)


def pack_records(records: Records) -> dict[int, PackedRecords]:
    """Return the packed records of each partition that has any."""
    assert 0 < len(records) <= MAX_BATCH_RECORDS
    words = _view_as_words(records)
    partitions = np.empty(len(records), np.uint8)
    counts = np.zeros(PARTITION_COUNT, np.int64)
    varying_bits = np.zeros(WORDS_PER_RECORD, np.int64)
    _scan_records(records, words, partitions, counts, varying_bits)
    columns = np.flatnonzero(varying_bits.view(np.uint8)).astype(np.uint8)
    ends = np.cumsum(counts)
    positions = np.empty(len(records), np.uint16)
    cells = np.empty((len(records), len(columns)), np.uint8)
    _scatter_cells(words.view(np.uint8), partitions, columns, ends - counts, positions, cells)
    template = words[0].tobytes()
    column_bytes = columns.tobytes()
    bounds = zip((ends - counts).tolist(), ends.tolist(), strict=True)
    return {
        partition: PackedRecords(
            template, column_bytes, positions[start:end].tobytes(), cells[start:end].tobytes()
        )
        for partition, (start, end) in enumerate(bounds)
        if start < end
    }


def count_records(part: BatchPart | PackedRecords) -> int:
    return len(part.positions) // 2


def validate_part(part: BatchPart, partition: int) -> None:
    """Raise `MessageRejectedError` unless `part` is safe for `unpack_records`, which has no bounds checks."""
    count = count_records(part)
    if not (0 < count <= MAX_BATCH_RECORDS and len(part.positions) == 2 * count):
        reason = f"positions must hold 1 to {MAX_BATCH_RECORDS} uint16, got {len(part.positions)} bytes"
    elif len(part.template) != RECORD.itemsize:
        reason = f"template must have {RECORD.itemsize} bytes, got {len(part.template)}"
    elif len(part.cells) != count * len(part.columns):
        reason = f"cells must have {count * len(part.columns)} bytes, got {len(part.cells)}"
    elif len(part.columns) > RECORD.itemsize:
        reason = f"columns must have at most {RECORD.itemsize} entries, got {len(part.columns)}"
    elif max(part.columns, default=0) >= RECORD.itemsize:
        reason = f"columns must be below {RECORD.itemsize}, got {max(part.columns)}"
    elif not part.partition_mask >> partition & 1:
        reason = f"partition_mask {part.partition_mask:#x} does not include partition {partition}"
    else:
        return
    raise MessageRejectedError(MALFORMED, reason)


def unpack_records(parts: dict[int, BatchPart], input_id: int) -> Records:
    """Merge the validated `parts` of one batch, keyed by partition. Invalid records are dropped."""
    positions = np.frombuffer(b"".join(part.positions for part in parts.values()), np.uint16)
    present = np.zeros(int(positions.max()) + 1, np.int32)
    present[positions] = 1
    ranks = np.cumsum(present, dtype=np.int32)
    # Repeated positions would leave rows unfilled. No sensor sends them, so any order will do.
    are_positions_unique = ranks[-1] == len(positions)
    row_indices = (
        ranks.take(positions) - 1 if are_positions_unique else np.arange(len(positions), dtype=np.int32)
    )
    records = np.empty(len(positions), RECORD)
    start = 0
    words = _view_as_words(records)
    rows = words.view(np.uint8)
    for part in parts.values():
        columns = np.frombuffer(part.columns, np.uint8)
        cells = np.frombuffer(part.cells, np.uint8)
        end = start + count_records(part)
        _expand_cells(
            np.frombuffer(part.template, np.int64), columns, cells, row_indices[start:end], words, rows
        )
        start = end
    partition_mask = sum(1 << partition for partition in parts)
    return records[: _filter_valid_records(records, partition_mask, input_id)]
