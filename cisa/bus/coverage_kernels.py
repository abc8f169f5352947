"""The union of two packed sets, which every update of a scan's incident computes."""

from cisa.compiled.kernels import kernel
from cisa.records import Array, Row


@kernel
def merge_ranges(old: Array, new: Array, out_ranges: Array) -> int:
    """Write the lowest ranges of the union of two sorted arrays to `out_ranges`. Return their number."""
    old_index = 0
    new_index = 0
    range_count = 0
    while old_index < len(old) or new_index < len(new):
        is_old_next = new_index == len(new) or (
            old_index < len(old)
            and (old[old_index].major, old[old_index].first) <= (new[new_index].major, new[new_index].first)
        )
        current: Row = old[old_index] if is_old_next else new[new_index]
        old_index += is_old_next
        new_index += not is_old_next
        previous: Row = out_ranges[max(range_count - 1, 0)]
        is_connected = current.first <= previous.last or current.first - previous.last == 1
        if range_count and current.major == previous.major and is_connected:
            previous.last = max(previous.last, current.last)
        elif range_count == len(out_ranges):
            break
        else:
            out_ranges[range_count] = current
            range_count += 1
    return range_count
