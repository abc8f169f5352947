"""The hosts and services of each reported scan, packed for its finding."""

import numpy as np

from cisa.bus.coverage import HOSTS, SERVICES
from cisa.features.catalogue import Contacts
from cisa.features.windows import REPORTED
from cisa.records import Array, take_rows


def pack_coverage(contacts: Contacts, scopes: Array) -> tuple[list[bytes], list[bytes]]:
    """Return the packed hosts and the packed services of each source in `contacts`.

    If a scan is only part of a source's traffic, contacts on services that it did not scan are left out.
    """
    rows = contacts.rows
    indices = np.arange(len(scopes)).repeat(np.diff(contacts.starts))
    has_other_traffic = (scopes["targets"] > 0) & (scopes["is_dominant"] == 0)
    if has_other_traffic.any():
        keys = indices << 24 | rows["proto"].astype(np.int64) << 16 | rows["port"]
        is_selected = ~has_other_traffic[indices] | np.isin(keys, keys[rows["traits"] & REPORTED > 0])
        rows = take_rows(rows, np.flatnonzero(is_selected))
        indices = indices[is_selected]
    hosts = HOSTS.pack_sets(len(scopes), indices, rows["dst_hi"], rows["dst_lo"])
    services = SERVICES.pack_sets(len(scopes), indices, rows["proto"], rows["port"])
    return hosts, services
