"""Clustering of hosts by the distribution of services that they serve or use.

A connection belongs to its server's group or, if the server has none, to its client's group.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
lazy from sklearn.cluster import AgglomerativeClustering

from cisa.addresses import format_address, split_address
from cisa.features.connections.services import SERVICES, get_service_codes
from cisa.records import Array, Records, take_rows

type Role = Literal["servers", "clients"]

FIELD_PREFIX_BY_ROLE: dict[Role, str] = {"servers": "dst", "clients": "src"}
MIN_CONNECTIONS_PER_HOST = 20
MIN_CONNECTIONS_PER_GROUP = 100
MAX_HOSTS_PER_ROLE = 2000
MAX_GROUPS_PER_ROLE = 8
# The limit on the average Euclidean distance between the square roots of the service distributions of two
# clusters that are merged. Hosts with no service in common are 1.41 apart.
MAX_MERGE_DISTANCE = 0.7
NO_GROUP = -1


class HostGroup(NamedTuple):
    role: Role
    hosts: tuple[str, ...]


def _get_addresses(connections: Records, role: Role) -> pl.DataFrame:
    prefix = FIELD_PREFIX_BY_ROLE[role]
    return pl.DataFrame({"hi": connections[f"{prefix}_hi"], "lo": connections[f"{prefix}_lo"]})


class HostGroupIndex:
    """A lookup table from host address to the index of its group."""

    def __init__(self, groups: Sequence[HostGroup]) -> None:
        self._members: dict[Role, pl.DataFrame] = {}
        schema = dict.fromkeys(("hi", "lo", "group"), pl.Int64)
        for role in FIELD_PREFIX_BY_ROLE:
            rows = [
                (*split_address(host), group_index)
                for group_index, group in enumerate(groups)
                if group.role == role
                for host in group.hosts
            ]
            self._members[role] = pl.DataFrame(rows, schema, orient="row").unique(["hi", "lo"], keep="first")

    def assign_groups(self, connections: Records) -> Array:
        """Return the group index of each of `connections`, or `NO_GROUP`."""
        server_groups = self._look_up_groups(connections, "servers")
        client_groups = self._look_up_groups(connections, "clients")
        return server_groups.fill_null(client_groups).fill_null(NO_GROUP).to_numpy()

    def _look_up_groups(self, connections: Records, role: Role) -> pl.Series:
        addresses = _get_addresses(connections, role)
        return addresses.join(self._members[role], ["hi", "lo"], "left", maintain_order="left")["group"]


def _cluster_hosts(connections: Records, role: Role) -> list[HostGroup]:
    """Cluster the most active hosts in `role`, and return the groups by descending connection count."""
    hosts = (
        _get_addresses(connections, role)
        .with_columns(service=get_service_codes(connections))
        .group_by("hi", "lo")
        .agg("service", count=pl.len())
        .filter(pl.col("count") >= MIN_CONNECTIONS_PER_HOST)
        .sort("count", "hi", "lo", descending=[True, False, False])
        .head(MAX_HOSTS_PER_ROLE)
    )
    distributions = [np.bincount(codes, minlength=len(SERVICES)) / len(codes) for codes in hosts["service"]]
    cluster_ids = np.zeros(len(hosts), np.int64)
    if len(hosts) > 1:
        clustering = AgglomerativeClustering(None, linkage="average", distance_threshold=MAX_MERGE_DISTANCE)
        cluster_ids = clustering.fit_predict(np.sqrt(distributions))
    connection_counts = np.bincount(cluster_ids, hosts["count"].to_numpy())
    groups = []
    for cluster_id in np.argsort(-connection_counts, kind="stable")[:MAX_GROUPS_PER_ROLE]:
        if connection_counts[cluster_id] >= MIN_CONNECTIONS_PER_GROUP:
            addresses = hosts.filter(cluster_ids == cluster_id)["hi", "lo"].rows()
            groups.append(HostGroup(role, tuple(format_address(*address) for address in addresses)))
    return groups


def find_host_groups(connections: Records) -> list[HostGroup]:
    """Cluster the servers, then the clients of the connections whose server is in no group."""
    server_groups = _cluster_hosts(connections, "servers")
    ungrouped_rows = np.flatnonzero(HostGroupIndex(server_groups).assign_groups(connections) == NO_GROUP)
    return server_groups + _cluster_hosts(take_rows(connections, ungrouped_rows), "clients")
