"""Suricata as a baseline. Everything but scan detection is disabled, so that it runs at its fastest."""

import json
from pathlib import Path

APP_LAYER_PROTOCOLS = (
    "dcerpc dhcp dnp3 dns enip ftp http http2 ike imap krb5 modbus mqtt nfs ntp pgsql quic rdp rfb sip smb "
    "smtp snmp ssh telnet tftp tls bittorrent-dht"
)
SETTINGS = {
    "app-layer": {"protocols": {name: {"enabled": "no"} for name in APP_LAYER_PROTOCOLS.split()}},
    "flow": {"memcap": "2gb", "hash-size": 1 << 20, "prealloc": 100_000},
    "host": {"memcap": "1gb", "hash-size": 1 << 20},
    "logging": {"outputs": [{"console": {"enabled": "yes"}}]},
    "max-pending-packets": 4096,
    "outputs": [{"eve-log": {"enabled": "yes", "filename": "eve.json", "types": ["alert"]}}],
    "stats": {"enabled": "no"},
    "stream": {"memcap": "1gb", "checksum-validation": "no", "reassembly": {"depth": 1, "raw": "no"}},
    "unix-command": {"enabled": "no"},
    "vars": {"address-groups": {"HOME_NET": "any"}},
}
PROBE_MATCHERS = (
    *(("tcp", f"flags:{flags},12") for flags in ("S", "F", "0", "FPU")),
    ("udp", "flow:to_server,not_established"),
    ("icmp", "itype:8"),
)
THRESHOLD_OPTION = "threshold:type both, track by_src, count 20, seconds 60"


def build_command(directory: Path, extra_settings: dict | None = None) -> list[str]:
    """Write the settings and rules to `directory`, and return a command that logs to eve.json there.

    The caller appends `-r FILE` or an interface.
    """
    settings_path = directory / "suricata.yaml"
    rules_path = directory / "rates.rules"
    settings_path.write_text(f"%YAML 1.1\n---\n{json.dumps(SETTINGS | (extra_settings or {}))}\n")
    rules_path.write_text(
        "".join(
            f'alert {proto} any any -> any any (msg:"probe rate"; {match}; {THRESHOLD_OPTION}; sid:{sid};)\n'
            for sid, (proto, match) in enumerate(PROBE_MATCHERS, 1)
        )
    )
    return ["suricata", "-c", str(settings_path), "-S", str(rules_path), "-k", "none", "-l", str(directory)]


def get_flagged_sources(directory: Path) -> set[str]:
    with (directory / "eve.json").open() as alerts:
        return {json.loads(line)["src_ip"] for line in alerts}
