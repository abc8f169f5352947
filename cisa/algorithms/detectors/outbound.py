"""The context of outbound connections: how rare and how new a destination is, and how unusual a port."""

from typing import Any, NamedTuple

import numpy as np

from cisa.algorithms.contract import DAY, Array, ConnectionObserver, Context, Records, take_rows

HISTORY_TIMEOUT = 30 * DAY
BASELINE_DURATION = DAY  # daily jobs have run once by then
MAX_RARE_CLIENTS = 3  # plus one per 100 inside hosts
MIN_PEER_PORTS = 30  # a peer-to-peer client uses a different port for almost every peer

# These protocols poll by design: DNS, DHCP, NTP, NetBIOS, SNMP, IKE, syslog, SSDP, STUN and SIP.
POLLING_PORTS = (53, 853, 67, 123, 137, 161, 162, 500, 4500, 514, 1900, 3478, 19302, 5060)

STANDARD_PORTS = np.zeros(1 << 16, np.bool_)
STANDARD_PORTS[[80, 443, 3128, 8080, 8443]] = True  # web and proxies
STANDARD_PORTS[[22, 25, 110, 143, 465, 587, 993, 995, 873]] = True  # SSH, mail and rsync
STANDARD_PORTS[[1883, 5222, 5223, 5228, 5229, 5230, 5671, 8883]] = True  # push and message queues
STANDARD_PORTS[[1194, 1514, 5044, 5938, 6514, 9997, 10051]] = True  # VPN, remote support and log shipping


class Prevalence(NamedTuple):
    """What the network knows about each connection's destination."""

    client_count: Array
    host_count: Array  # inside hosts that connect outward; saturates at about 300
    is_rare: Array
    is_recurring: Array  # its clients have made more than two connections each, on average
    is_new: Array  # first contacted after the network had been observed for `BASELINE_DURATION`


class OutboundObserver(ConnectionObserver):
    """The base class of detectors that compare a host's outside destinations with those of other hosts."""

    key = "global"
    optional = False  # a sample of the address pairs would miss most attacks

    def __init__(self, options: Any, context: Context) -> None:
        super().__init__(options, context)
        self._networks = self.create_table(["input"], ["hosts"], idle_timeout=HISTORY_TIMEOUT)
        self._destinations = self.create_table(["dst"], ["clients"], idle_timeout=HISTORY_TIMEOUT)
        self._peer_ports = self.create_table(["src"], ["ports"], idle_timeout=DAY, max_age=DAY)

    def measure_prevalence(self, connections: Records) -> Prevalence:
        networks = self._networks.update_rows(connections)
        destinations = self._destinations.update_rows(connections)
        host_count = networks.count_distinct("hosts", "src")
        client_count = destinations.count_distinct("clients", "src")
        is_rare = client_count <= MAX_RARE_CLIENTS + host_count // 100
        is_new = networks.age - destinations.age >= BASELINE_DURATION
        return Prevalence(client_count, host_count, is_rare, destinations.count > 2 * client_count, is_new)

    def classify_ports(self, connections: Records) -> tuple[Array, Array]:
        """Return the masks of connections to an unusual port, and of those that are peer-to-peer instead."""
        is_unusual = ~STANDARD_PORTS.take(connections["dst_port"])
        indices = np.flatnonzero(is_unusual)
        hosts = self._peer_ports.update_rows(take_rows(connections, indices))
        ports = hosts.connections["dst_port"]
        is_peer_to_peer = np.zeros(len(connections), np.bool_)
        is_peer_to_peer[indices] = (hosts.count_distinct("ports", ports) >= MIN_PEER_PORTS) & (ports >= 1024)
        return is_unusual & ~is_peer_to_peer, is_peer_to_peer
