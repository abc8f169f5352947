"""Dispatch of export datagrams to the NetFlow and sFlow decoders."""

from functools import cached_property

import numpy as np

from cisa.addresses import format_address
from cisa.inputs.flows.netflow import NetflowDecoder
from cisa.inputs.flows.sflow import SflowDecoder
from cisa.inputs.packets.decoder import FrameDecoder
from cisa.inputs.packets.exports import DATAGRAM, IPFIX
from cisa.inputs.packets.frames import FRAME
from cisa.inputs.packets.octets import as_byte_array
from cisa.inputs.reader import InputStats
from cisa.inputs.senders import add_sender_name, convert_to_keys, tag_records
from cisa.records import SECOND, Array, Records, concatenate_rows, take_rows

_SFLOW_MAGIC = np.array([0, 0, 0, 5], np.uint8)
# Offsets in a message header. A datagram that yields a record has a whole header.
_VERSION_LOW_BYTE_OFFSET = 1
_IPFIX_EXPORT_TIME_OFFSET = 4
_NETFLOW_EXPORT_TIME_OFFSET = 8
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def _read_export_times(data: Array, starts: Array) -> Array:
    """Return the export time, in seconds, of each NetFlow or IPFIX message at `starts`."""
    is_ipfix = data[starts + _VERSION_LOW_BYTE_OFFSET] == IPFIX
    offsets = starts + np.where(is_ipfix, _IPFIX_EXPORT_TIME_OFFSET, _NETFLOW_EXPORT_TIME_OFFSET)
    time_bytes: Array = data[offsets[:, None] + np.arange(4)]
    return time_bytes.view(">u4").ravel().astype(np.int64)


class ExportDecoder:
    """A decoder for any mix of NetFlow v5, v9, IPFIX and sFlow v5 datagrams."""

    def __init__(self, stats: InputStats) -> None:
        self._stats = stats

    @cached_property
    def _netflow(self) -> NetflowDecoder:
        return NetflowDecoder(self._stats)

    @cached_property
    def _sflow(self) -> SflowDecoder:
        return SflowDecoder(self._stats)

    def warm_up(self) -> None:
        """Compile the kernels, or load them from the cache."""
        data = as_byte_array(bytes(1))
        self._decode_netflow(data, np.zeros(0, DATAGRAM))
        self._sflow.decode_datagrams(data, np.zeros(0, DATAGRAM))
        FrameDecoder(InputStats()).decode_frames(data, np.zeros(1, FRAME))

    def decode_datagrams(self, data: Array, datagrams: Array) -> tuple[Records, Array]:
        """Decode the ranges of `data` in `datagrams`. Return the records and their count per datagram."""
        is_sflow = datagrams["end"] - datagrams["start"] >= len(_SFLOW_MAGIC)
        magic_offsets = datagrams["start"][is_sflow, None] + np.arange(len(_SFLOW_MAGIC))
        is_sflow[is_sflow.nonzero()] = (data[magic_offsets] == _SFLOW_MAGIC).all(axis=1)
        if not is_sflow.any():
            return self._decode_netflow(data, datagrams)
        if is_sflow.all():
            return self._sflow.decode_datagrams(data, datagrams)
        record_counts = np.empty(len(datagrams), np.int64)
        flows, record_counts[~is_sflow] = self._decode_netflow(data, datagrams[~is_sflow])
        samples, record_counts[is_sflow] = self._sflow.decode_datagrams(data, datagrams[is_sflow])
        datagram_indices = is_sflow.argsort(kind="stable")
        sort_keys = np.repeat(datagram_indices, record_counts[datagram_indices])
        return take_rows(concatenate_rows([flows, samples]), sort_keys.argsort(kind="stable")), record_counts

    def _decode_netflow(self, data: Array, datagrams: Array) -> tuple[Records, Array]:
        """Decode `datagrams`, and tag each record with its exporter and that exporter's clock.

        sFlow needs no tag: its records have the time of arrival, so an agent's clock has no effect.
        """
        records, record_counts = self._netflow.decode_datagrams(data, datagrams)
        datagrams = take_rows(datagrams, np.flatnonzero(record_counts))
        hi = datagrams["src_hi"]
        lo = datagrams["src_lo"]
        keys = convert_to_keys((hi * _HASH_MULTIPLIER ^ lo) * _HASH_MULTIPLIER)
        tag_records(
            records,
            record_counts[record_counts > 0],
            keys,
            _read_export_times(data, datagrams["start"]) * SECOND,
        )
        names = self._stats.sender_names
        distinct_keys, indices = np.unique(keys, return_index=True)
        for key, index in zip(distinct_keys.tolist(), indices.tolist(), strict=True):
            if key not in names:
                add_sender_name(names, key, format_address(int(hi[index]), int(lo[index])))
        return records, record_counts
