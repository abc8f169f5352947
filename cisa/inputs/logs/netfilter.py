"""Linux netfilter: iptables, nftables, ufw, firewalld, Shorewall, ulogd, Proxmox and Ubiquiti."""

from cisa.inputs.logs.fields import DENY, END_OF_HEADER, PERMIT, REJECT
from cisa.inputs.logs.format import PREFIX_KEYWORDS, LineFormat, map_fields

# The first occurrence of a key is used, so the packet embedded in an ICMP error is skipped.
_KEYS = map_fields(
    dst_mac="MAC MACDST",
    src_ip="SRC",
    dst_ip="DST",
    length="LEN",
    ttl="TTL HOPLIMIT",
    proto="PROTO",
    src_port="SPT",
    dst_port="DPT",
    flag_names="WINDOW",  # The TCP flags have no key, and follow this one.
    icmp_type="TYPE",
    icmp_code="CODE",
    icmp_id="ID",
)
# The action appears only in the rule's log prefix. Ubiquiti encodes it as one letter, as in [WAN_IN-20-D].
_KEYWORDS = PREFIX_KEYWORDS | {"-a": PERMIT, "-d": DENY, "-r": REJECT, "kernel": END_OF_HEADER}

LINE_FORMATS = [
    LineFormat([marker], ["{words}" + marker + "{pairs}"], _KEYS, keywords=_KEYWORDS)
    for marker in ("IN=", "OUT=")
]
