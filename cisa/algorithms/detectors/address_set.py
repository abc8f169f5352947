"""A set of addresses and prefixes from a file, with vectorised look-up."""

import socket
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
lazy import polars as pl

from cisa.algorithms.contract import Array
from cisa.errors import CisaError
from cisa.records import IPV4_MAPPED

MAX_FILE_BYTES = 128 << 20
_BLOCK_BITS = 9
_IPV4_PATTERN = r"^(\d{1,3})\.(\d{1,3})\.(\d{1,3})\.(\d{1,3})(?:/(\d{1,2}))?$".replace(r"\d", "[0-9]")
_FIRST_FIELD_PATTERN = r"^[\s\x{FEFF}]*([^\s,;#\x{FEFF}]+)"


class AddressSet:
    """The first field of each line of a file. `#` and `;` start a comment."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        fields = _read_fields(path)
        ipv4_firsts, ipv4_lasts = _parse_ipv4(fields)
        ipv6_ranges = _parse_ipv6(fields.filter(fields.str.contains(":", literal=True)).to_list())
        self.entry_count = len(ipv4_firsts) + len(ipv6_ranges)
        self.invalid_count = len(fields) - self.entry_count
        if self.invalid_count and not self.entry_count:
            raise CisaError(f"{path}: no line starts with an address or a prefix")
        # Ranges are sorted by their first address, and each `last` is the maximum so far.
        self._ipv4_firsts = ipv4_firsts.astype(np.uint32)
        self._ipv4_lasts = np.maximum.accumulate(ipv4_lasts).astype(np.uint32)
        self._ipv6_firsts = np.array([first for first, _ in ipv6_ranges], "S16")
        self._ipv6_lasts = np.array(list(accumulate((last for _, last in ipv6_ranges), max)), "S16")
        self._has_block = _mark_blocks(self._ipv4_firsts, self._ipv4_lasts)

    def match_addresses(self, hi: Array, lo: Array) -> Array:
        is_ipv4 = (hi == 0) & (lo >> 32 == IPV4_MAPPED >> 32)
        addresses = lo.astype(np.uint32)
        matches = np.zeros(len(hi), np.bool_)
        indices = np.flatnonzero(is_ipv4 & self._has_block.take(addresses >> _BLOCK_BITS))
        matches[indices] = _search_ranges(self._ipv4_firsts, self._ipv4_lasts, addresses[indices])
        if len(self._ipv6_firsts):
            indices = np.flatnonzero(~is_ipv4)
            packed = np.column_stack((hi[indices], lo[indices])).astype(">i8").view("S16").ravel()
            matches[indices] = _search_ranges(self._ipv6_firsts, self._ipv6_lasts, packed)
        return matches


def _read_fields(path: Path) -> pl.Series:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise CisaError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB")
    lines = pl.Series([data.decode(errors="replace")]).str.split("\n").explode()
    return lines.str.extract(_FIRST_FIELD_PATTERN).drop_nulls()


def _parse_ipv4(fields: pl.Series) -> tuple[Array, Array]:
    """Return the first and last address of each valid IPv4 entry, sorted."""
    groups = fields.str.extract_groups(_IPV4_PATTERN).struct.unnest().drop_nulls("1")
    numbers = groups.cast(pl.Int16).fill_null(32).to_numpy().reshape(-1, 5)
    numbers = numbers[(numbers[:, :4] <= 255).all(axis=1) & (numbers[:, 4] <= 32)]
    addresses = numbers[:, :4].astype(np.uint8, order="C").view(">u4").ravel().astype(np.int64)
    host_masks = (1 << (32 - numbers[:, 4].astype(np.int64))) - 1
    order = np.argsort(addresses & ~host_masks)
    return (addresses & ~host_masks)[order], (addresses | host_masks)[order]


def _parse_ipv6(fields: list[str]) -> list[tuple[bytes, bytes]]:
    """Return the packed first and last address of each valid IPv6 entry, sorted."""
    ranges = []
    for field in fields:
        address, separator, length = field.partition("/")
        with suppress(OSError, ValueError):  # the caller counts the invalid entries
            number = int.from_bytes(socket.inet_pton(socket.AF_INET6, address))
            prefix_length = int(length) if separator else 128
            if 0 <= prefix_length <= 128:
                host_mask = (1 << 128 - prefix_length) - 1
                ranges.append(((number & ~host_mask).to_bytes(16), (number | host_mask).to_bytes(16)))
    return sorted(ranges)


def _mark_blocks(firsts: Array, lasts: Array) -> Array:
    """Return which blocks of addresses overlap a range, so that most addresses need no binary search."""
    has_block = np.zeros(1 << 32 - _BLOCK_BITS, np.bool_)
    has_block[firsts >> _BLOCK_BITS] = True
    range_ends, indices = np.unique(lasts, return_index=True)
    first_blocks = firsts[indices] >> _BLOCK_BITS
    last_blocks = range_ends >> _BLOCK_BITS
    is_wide = last_blocks > first_blocks
    for first, last in zip(first_blocks[is_wide].tolist(), last_blocks[is_wide].tolist(), strict=True):
        has_block[first : last + 1] = True
    return has_block


def _search_ranges(firsts: Array, lasts: Array, addresses: Array) -> Array:
    indices = np.searchsorted(firsts, addresses, side="right") - 1
    return np.asarray((indices >= 0) & (addresses <= lasts[indices]))
