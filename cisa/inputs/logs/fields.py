"""The intermediate representation of a log line: its fields, its line flags and its parse status."""

import numpy as np

# Value types, which select the parser of a field.
NUMBER = 0  # decimal, 0x hexadecimal or a well-known name
ADDRESS = 1
TIMESTAMP = 2
DURATION = 3  # seconds, as 1.5 or 0:02:04
KEYWORD = 4  # one of the format's keywords
MAC = 5
FLAGS = 6  # TCP flags as a number, letters such as SA, or names such as SYN-ACK
HEX_FLAGS = 7
FLAG_NAMES = 8  # TCP flag names anywhere in the rest of the line
STATE = 9  # a keyword, or the TCP flags of both endpoints, such as S_RA
MESSAGE = 10  # a nested log line
DETAIL = 11  # a keyword that can qualify the verdict, but cannot supply one
CONTENT = 12  # any text whose presence shows that the device inspected the payload, such as a URL
ENDPOINT = 13  # an IPv4 address, which may be empty, a colon and a port
ICMP_TYPE = 14  # a number, a name, or a service such as icmp/3/1
ZONE = 15  # a UTC offset, an abbreviation or an IANA name
PACKET_SUMMARY = 16  # the Info column of Wireshark

# The field names are public: `[formats]` in the configuration refers to them.
FIELD_TYPES = {
    "src_ip": ADDRESS,
    "dst_ip": ADDRESS,
    "src_port": NUMBER,
    "dst_port": NUMBER,
    "packet_src_ip": ADDRESS,  # overrides `src_ip`, which is then that of an intermediate interface
    "packet_dst_ip": ADDRESS,
    "src_endpoint": ENDPOINT,
    "dst_endpoint": ENDPOINT,
    "proto": NUMBER,
    "proto_number": NUMBER,  # overrides `proto`, which then names only some protocols
    "icmp_type": ICMP_TYPE,
    "icmp_code": NUMBER,
    "icmp_id": NUMBER,
    "ttl": NUMBER,
    "length": NUMBER,  # of one IP packet
    "dst_mac": MAC,
    "flags": FLAGS,
    "flag_names": FLAG_NAMES,
    "hex_flags": HEX_FLAGS,
    "hex_reply_flags": HEX_FLAGS,
    "kind": KEYWORD,  # if a format declares it, a line is ignored unless its value is a keyword
    "action": KEYWORD,
    "reason": DETAIL,  # may occur several times in a line
    "content": CONTENT,
    "summary": PACKET_SUMMARY,
    "state": STATE,
    "start": TIMESTAMP,  # the start of the connection
    "date": TIMESTAMP,
    "clock": TIMESTAMP,  # the time of day
    "zone": ZONE,
    "duration": DURATION,
    "duration_ms": NUMBER,
    "src_bytes": NUMBER,
    "dst_bytes": NUMBER,
    "total_bytes": NUMBER,
    "payload_bytes": NUMBER,  # both directions, without headers
    "in_bytes": NUMBER,  # one direction, where it is not known which
    "out_bytes": NUMBER,  # the other direction
    "src_packets": NUMBER,
    "dst_packets": NUMBER,
    "total_packets": NUMBER,
    "message": MESSAGE,
    "time": TIMESTAMP,  # the time of the packet, or the end of the connection
    "count": NUMBER,
}
FIELD_INDICES = {name: index for index, name in enumerate(FIELD_TYPES)}

# Sentinel field values. Valid values are never negative.
ABSENT = -1
INVALID = -2

# Scratch space for the line being parsed. Templates address a field by index, in an int64 view of it.
_INTERNAL_FIELDS = ("src_hi", "src_lo", "dst_hi", "dst_lo", "line_flags", "message_end", "record_end")
PARSED_LINE = np.dtype([(name, "i8") for name in (*FIELD_TYPES, *_INTERNAL_FIELDS)])

# Line flags, set by a line's format and keywords.
# Bits 0-7 hold the source's TCP flags, and bits 8-15 the destination's.
REPLY_SHIFT = 8
HAS_TCP_FLAGS = 1 << 16
PERMIT = 1 << 17
DENY = 1 << 18
REJECT = 1 << 19  # denied, with an error sent to the source
ANSWERED = 1 << 20
UNANSWERED = 1 << 21
RESET = 1 << 22  # by the destination, either immediately or after data was exchanged
MIDSTREAM = 1 << 23  # the device missed the start, so the initiator and the outcome are unknown
CONNECTION = 1 << 24  # the line describes a connection, and the source is its initiator
UNIDIRECTIONAL = 1 << 25  # the reverse direction is logged in a separate line
ENDED = 1 << 26  # the counters are final, so zero reply packets means unanswered
MIXED_EVENTS = 1 << 27  # the format also carries events without addresses or a protocol
IGNORE_LINE = 1 << 28
LINK_MULTICAST = 1 << 29  # sent to a link-layer broadcast or multicast address
ICMP_IN_PORTS = 1 << 30  # the ICMP type is in `src_port`, and the code in `dst_port`, or both in one
ICMP_IN_SRC_PORT = 1 << 31  # the ICMP type is in the low byte of `src_port`, and the code in the high byte
OMITS_ACK = 1 << 32  # ACK is logged only together with SYN
END_OF_HEADER = 1 << 33  # this keyword is a syslog tag, so the keywords before it are discarded
UNESTABLISHED = 1 << 34  # for protocols other than TCP, any reply packets were ICMP errors
UNKNOWN_DIRECTION = 1 << 35  # the line does not identify the initiator
DAY_FIRST = 1 << 36  # 01/02/2024 is February 1
MONTH_FIRST = 1 << 37  # 01/02/2024 is January 2
INSPECTED = 1 << 38  # a URL, threat or authentication event, whose verdict is not about the contact
CAPTURED = 1 << 39  # the line is one packet of a capture, which also has the replies
SAMPLED_FLOW = 1 << 40  # the device logs only a sample of the packets
EMBEDDED = 1 << 41  # the record is the JSON string around the marker, and one line can have many
RELATIVE_TIME = 1 << 42  # a small number counts seconds from the start of the capture
SERIAL_DATES = 1 << 43  # a five-digit number counts days from 1899-12-30, as in a spreadsheet
UTC_TIMES = 1 << 44  # a timestamp without a zone is in UTC
REQUIRES_KEYWORD = 1 << 45  # only `action` or `state` can give the outcome
MISSING_COLUMNS = 1 << 46  # the table has no port or no outcome column, so its rows are rejected
RESET_BY_SOURCE = 1 << 47  # like RESET, with UNKNOWN_DIRECTION
HIDES_ACK = 1 << 48  # the ACK flag of a FIN or RST segment is not logged
IP_BYTE_COUNTERS = 1 << 49  # byte counters include headers, and a counter that is zero may be omitted
INFERS_SYN = 1 << 50  # TCP flags may be missing, and then a SYN is recognised by its size
NEGATION = 1 << 51  # this keyword cancels the next one
VERDICT_MASK = PERMIT | DENY | REJECT

# Parse statuses. Every status from FIRST_REJECTED_STATUS on rejects the line.
PARSED = 0
IGNORED = 1
BAD_LAYOUT = 2
BAD_ADDRESS = 3
BAD_PROTOCOL = 4
BAD_PORT = 5
BAD_TIME = 6
TOO_LONG = 7
BAD_OUTCOME = 8
BAD_COLUMNS = 9
EMPTY_OUTCOME = 10
FIRST_REJECTED_STATUS = BAD_LAYOUT

MAX_LINE_BYTES = 1 << 16

# The reason for each rejection status. These strings are public: they are metric label values.
REJECTION_REASONS = {
    BAD_LAYOUT: "cut short, or not laid out as its format requires",
    BAD_ADDRESS: "missing or invalid IP address",
    BAD_PROTOCOL: "missing or unknown protocol",
    BAD_PORT: "missing or invalid port",
    BAD_TIME: "missing, invalid or ambiguous time (for 01/02/2024, set `dates` under [formats])",
    TOO_LONG: "line longer than 64 KiB",
    BAD_OUTCOME: "unknown action or state (list it in `permit`, `deny` or `reject` under [formats])",
    BAD_COLUMNS: "table without a port or outcome column (name it in `columns` under [formats])",
    EMPTY_OUTCOME: "empty action or state column (name another in `columns` under [formats])",
}
