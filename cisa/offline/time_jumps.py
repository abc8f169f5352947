"""Keeps the first records after a gap in one batch with those that advance the clock."""

from collections.abc import Iterable, Iterator

from cisa.inputs.table.ring import CLOCK_WINDOW_SIZE
from cisa.records import Records, concatenate_rows, create_empty_records


def defer_time_jumps(batches: Iterable[Records], min_jump: int) -> Iterator[Records]:
    """Move the trailing records that are over `min_jump` ahead of the clock to the next batch.

    The clock follows a jump only after `CLOCK_WINDOW_SIZE` records. Fewer at the end of a batch would be
    published before the tick that expires the windows, and would join their source's expired activity.
    """
    deferred_records = create_empty_records()
    previous_times: list[int] = []
    for batch in batches:
        records = concatenate_rows([deferred_records, batch]) if len(deferred_records) else batch
        recent_times = [*previous_times, *records["time"][-CLOCK_WINDOW_SIZE:].tolist()][-CLOCK_WINDOW_SIZE:]
        max_time = min(recent_times, default=0) + min_jump
        ready_count = len(records)
        while ready_count and records["time"][ready_count - 1] > max_time:
            ready_count -= 1
        deferred_records = records[ready_count:].copy()
        ready_records = records[:ready_count]
        previous_times += ready_records["time"][-CLOCK_WINDOW_SIZE:].tolist()
        del previous_times[:-CLOCK_WINDOW_SIZE]
        yield ready_records
    if len(deferred_records):
        yield deferred_records
