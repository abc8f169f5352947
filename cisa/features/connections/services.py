"""Mapping from a connection's protocol and port to a service name, spelled as in the KDD data."""

from functools import lru_cache

import numpy as np

from cisa.records import ICMP, ICMPV6, PROTOCOL_NAMES, TCP, UDP, Array, Records

FIRST_PRIVATE_PORT = 1024
OTHER = "other"  # any unnamed port below `FIRST_PRIVATE_PORT`
PRIVATE = "private"  # any other unnamed port

_TCP_SERVICES = {
    5: "rje",
    7: "echo",
    9: "discard",
    11: "systat",
    13: "daytime",
    15: "netstat",
    20: "ftp_data",
    21: "ftp",
    22: "ssh",
    23: "telnet",
    25: "smtp",
    37: "time",
    42: "name",
    43: "whois",
    53: "domain",
    57: "mtp",
    70: "gopher",
    71: "remote_job",
    79: "finger",
    80: "http",
    84: "ctf",
    87: "link",
    95: "supdup",
    101: "hostnames",
    102: "iso_tsap",
    105: "csnet_ns",
    109: "pop_2",
    110: "pop_3",
    111: "sunrpc",
    113: "auth",
    117: "uucp_path",
    119: "nntp",
    137: "netbios_ns",
    138: "netbios_dgm",
    139: "netbios_ssn",
    143: "imap4",
    150: "sql_net",
    175: "vmnet",
    179: "bgp",
    210: "Z39_50",
    389: "ldap",
    433: "nnsp",
    443: "http_443",
    512: "exec",
    513: "login",
    514: "shell",
    515: "printer",
    520: "efs",
    530: "courier",
    540: "uucp",
    543: "klogin",
    544: "kshell",
    6000: "X11",
    6667: "IRC",
    # Common today, and absent from the KDD data.
    445: "smb",
    465: "smtps",
    587: "submission",
    993: "imaps",
    995: "pop3s",
    1433: "mssql",
    3306: "mysql",
    3389: "rdp",
    5432: "postgres",
    5900: "vnc",
    8080: "http_8080",
}
_UDP_SERVICES = {
    53: "domain_u",
    67: "dhcp",
    69: "tftp_u",
    123: "ntp_u",
    161: "snmp",
    443: "quic",
    5353: "mdns",
}
_ICMP_SERVICES = {0: "ecr_i", 3: "urp_i", 5: "red_i", 8: "eco_i", 13: "tim_i"}
_ICMPV6_SERVICES = {1: "urp_i", 128: "eco_i", 129: "ecr_i", 137: "red_i"}

# By protocol, then by destination port or ICMP type.
SERVICE_NAMES_BY_PROTOCOL = {
    TCP: _TCP_SERVICES,
    UDP: _UDP_SERVICES,
    ICMP: _ICMP_SERVICES,
    ICMPV6: _ICMPV6_SERVICES,
}
SERVICES = (
    OTHER,
    PRIVATE,
    *sorted({name for names in SERVICE_NAMES_BY_PROTOCOL.values() for name in names.values()}),
)

# A service key is `protocol_index << 16 | port`. All protocols without named services have index 0, and
# their IP protocol number instead of a port.
_PROTOCOL_INDICES = np.zeros(256, np.int64)
_PROTOCOL_INDICES[list(SERVICE_NAMES_BY_PROTOCOL)] = range(1, len(SERVICE_NAMES_BY_PROTOCOL) + 1)
SERVICE_KEY_COUNT = (len(SERVICE_NAMES_BY_PROTOCOL) + 1) << 16


def _build_code_table() -> Array:
    """Return the index into `SERVICES` for each protocol index and port."""
    codes = np.zeros((len(SERVICE_NAMES_BY_PROTOCOL) + 1, 1 << 16), np.uint8)
    codes[_PROTOCOL_INDICES[[TCP, UDP]], FIRST_PRIVATE_PORT:] = SERVICES.index(PRIVATE)
    for proto, names in SERVICE_NAMES_BY_PROTOCOL.items():
        codes[_PROTOCOL_INDICES[proto], list(names)] = [SERVICES.index(name) for name in names.values()]
    return codes


_CODE_TABLE = _build_code_table()


def get_service_keys(records: Records) -> Array:
    """Return each record's service key: an integer below `SERVICE_KEY_COUNT` for its protocol and port."""
    proto = records["proto"]
    port = np.where((proto == ICMP) | (proto == ICMPV6), records["src_port"], records["dst_port"])
    protocol_index = _PROTOCOL_INDICES[proto]
    return np.asarray(protocol_index << 16 | np.where(protocol_index, port, proto))


def get_service_codes(records: Records) -> Array:
    """Return each record's index into `SERVICES`."""
    return np.asarray(_CODE_TABLE.ravel()[get_service_keys(records)])


def get_service_name(proto: int, port: int) -> str:
    return str(SERVICES[_CODE_TABLE[_PROTOCOL_INDICES[proto], port]])


def format_service_key(key: int) -> str:
    """Format `key` as the service's name or, if it has none, as number and protocol: 8443/tcp or 47/ip."""
    protocol_index, number = divmod(key, 1 << 16)
    if not protocol_index:
        return f"{number}/ip"
    proto = list(SERVICE_NAMES_BY_PROTOCOL)[protocol_index - 1]
    name = SERVICE_NAMES_BY_PROTOCOL[proto].get(number)
    if name is None:
        return f"{number}/{PROTOCOL_NAMES[proto]}"
    return f"{name}6" if proto == ICMPV6 else name


@lru_cache(maxsize=4096)
def parse_service_key(text: str) -> int:
    """Parse the output of `format_service_key`. A named service may also be given by number, as in 80/tcp."""
    number, _, protocol = text.partition("/")
    protocols = ["ip", *(PROTOCOL_NAMES[proto] for proto in SERVICE_NAMES_BY_PROTOCOL)]
    if number.isdecimal() and int(number) < 1 << 16 and protocol in protocols:
        return protocols.index(protocol) << 16 | int(number)
    for protocol_index, names in enumerate(SERVICE_NAMES_BY_PROTOCOL.values(), 1):
        for port in names:
            key = protocol_index << 16 | port
            if format_service_key(key) == text:
                return key
    raise ValueError(f"{text[:40]!r} is not a service like http or 8443/tcp")
