"""Detection of lost flow records from the sequence numbers of an exporter's messages.

NetFlow v9 numbers messages. NetFlow v5 and IPFIX number the records that were sent before a message.
Exporters deviate: some include the message's own records or count templates, and some number v9 by records.
An increment that one of these conventions explains is not a gap.
"""

from cisa.compiled.kernels import checked_inline
from cisa.inputs.flows.netflow_records import wrap_to_int32
from cisa.inputs.packets.exports import V9
from cisa.records import Row

UNKNOWN_COUNT = -1  # of the records in a message that could not be decoded completely
_MAX_GAP = 1 << 20  # a larger increment is a restart of the exporter


@checked_inline
def update_sequence(
    exporter: Row, version: int, sequence: int, record_count: int, template_count: int
) -> int:
    """Store a message's `sequence` number, and return the number of records that were lost before it.

    The result is an estimate for v9. It is negative for a reordered message, which fills an earlier gap.
    """
    increment = wrap_to_int32(sequence - exporter.sequence)
    previous_count = exporter.record_count
    if -_MAX_GAP < increment < 0 < record_count <= exporter.gap_size:
        exporter.gap_size -= record_count
        return -record_count
    explained_increments = (previous_count + exporter.template_count, record_count + template_count)
    exporter.sequence = sequence
    exporter.record_count = record_count
    exporter.template_count = template_count
    if previous_count == UNKNOWN_COUNT or record_count == UNKNOWN_COUNT or not 1 < increment < _MAX_GAP:
        exporter.gap_size = 0
    elif version != V9:
        exporter.gap_size = increment - previous_count if increment > max(explained_increments) else 0
    elif increment in explained_increments or increment in (previous_count, record_count):
        exporter.gap_size = 0
    else:
        exporter.gap_size = (increment - 1) * max(previous_count, record_count, 1)
    return int(exporter.gap_size)
