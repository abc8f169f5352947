"""Symbolic names that logs use for protocols, ports, ICMP types, time zones and TCP flags."""

from cisa.records import ACK, FIN, PSH, RST, SYN, URG

NOT_IP = 256


def _parse_name_table(table: str) -> dict[str, int]:
    """Map names to numbers, given space-separated entries like `17=udp,rtp`. `+` encodes a space."""
    numbers = {}
    for entry in table.split():
        number, names = entry.split("=")
        for name in names.split(","):
            numbers[name.replace("+", " ")] = int(number)
    return numbers


# Argus names some UDP flows by their payload protocol, and also reports non-IP traffic. Azure writes T and U.
PROTOCOLS = _parse_name_table(
    "0=ip,hopopt,unknown_transport 1=icmp 2=igmp 4=ipip 6=tcp,t 17=udp,u,rtp,rtcp,udt 41=ipv6 46=rsvp "
    "47=gre 50=esp 51=ah 58=icmpv6,icmp6,ipv6-icmp 88=eigrp 89=ospf 103=pim 112=vrrp,carp "
    f"115=l2tp 132=sctp 136=udplite {NOT_IP}=arp,rarp,llc,lldp,man,ipx"
)
PORTS = _parse_name_table(
    "21=ftp 22=ssh 23=telnet 25=smtp 53=domain 67=bootps 68=bootpc 69=tftp 80=http,www 110=pop3 111=sunrpc "
    "123=ntp 137=netbios-ns 138=netbios-dgm 139=netbios-ssn 143=imap 161=snmp 389=ldap 443=https "
    "445=microsoft-ds 500=isakmp 514=syslog 993=imaps 995=pop3s"
)
UNKNOWN_ICMP_TYPE = 255  # reserved in ICMP and in ICMPv6
NAMED_ICMP_TYPE = 1 << 16
_ICMP_TYPE_NAMES = {  # (ICMP type, ICMPv6 type) -> names
    (0, 129): "reply,echo-reply,echo+reply",
    (3, 1): "unreach,unreachport,unreachproto,dest-unreach,destination+unreachable",
    (3, 2): "needfrag,packet+too+big",
    (5, 137): "redirect",
    (8, 128): "request,echo,echo-request,echo+request,ping,ping6",
    (9, 134): "router+advertisement",
    (10, 133): "router+solicitation",
    (11, 3): "timexceed,time-exceeded,time+exceeded",
    (12, 4): "paramprob,parameter+problem",
    (13, UNKNOWN_ICMP_TYPE): "tstamp,timestamp",
    (14, UNKNOWN_ICMP_TYPE): "tstampreply,timestamp+reply",
    (17, UNKNOWN_ICMP_TYPE): "maskreq,address+mask+request",
    (18, UNKNOWN_ICMP_TYPE): "maskreply,address+mask+reply",
    (UNKNOWN_ICMP_TYPE, 135): "neighbor+solicitation",
    (UNKNOWN_ICMP_TYPE, 136): "neighbor+advertisement",
}
# The value of a name has the ICMP type in its low byte and the ICMPv6 type in the next.
ICMP_TYPES = _parse_name_table(
    " ".join(f"{NAMED_ICMP_TYPE | v6 << 8 | v4}={names}" for (v4, v6), names in _ICMP_TYPE_NAMES.items())
)
NAME_TABLES_BY_FIELD = {"proto": PROTOCOLS, "src_port": PORTS, "dst_port": PORTS, "icmp_type": ICMP_TYPES}

UTC_OFFSET_MINUTES = _parse_name_table(
    "0=UTC,GMT,WET 60=CET,MET,MEZ,WAT,WEST 120=CEST,MEST,MESZ,EET,CAT,SAST 180=EEST,MSK,EAT,IDT,TRT 240=GST "
    "300=PKT 345=NPT 420=ICT,WIB 480=SGT,HKT,MYT,PHT,AWST,WITA 540=JST,KST 570=ACST 600=AEST 630=ACDT "
    "660=AEDT 720=NZST 780=NZDT -150=NDT -180=ADT,BRT -210=NST -240=EDT -300=EST,CDT -360=MDT "
    "-420=MST,PDT -480=AKDT -540=AKST -600=HST"
)
# The meanings of each ambiguous abbreviation, the most common first.
AMBIGUOUS_UTC_OFFSET_MINUTES = {
    "AST": (-240, 180),
    "BST": (60, 360),
    "CST": (-360, 480),
    "IST": (330, 60, 120),
    "PST": (-480, 480),
}

TCP_FLAGS = {"fin": FIN, "syn": SYN, "rst": RST, "psh": PSH, "push": PSH, "ack": ACK, "urg": URG}
