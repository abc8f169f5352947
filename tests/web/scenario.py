"""The console's test scenario: the demo traffic, a flood, a synthetic MMDB file, a suppression, a plugin."""

import numpy as np

from cisa.algorithms.contract import Algorithm
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import merge_by_time
from tests.outputs.factories import write_mmdb

HTML_PAYLOAD = '"><img src=x class=injected>'
FORMULA_PAYLOAD = "=1+1"
GEOIP_NETWORKS = {
    "203.0.113.0/27": ("NL", 64496, "Example Hosting"),
    "203.0.113.32/27": ("US", 64497, "Sample Cloud"),
    "198.51.100.0/24": ("BR", 64498, "Test Telecom"),
    "2001:db8::/32": ("DE", 64499, "Beispiel Netz"),
}


class PortCounter(Algorithm):
    """A plugin for whose monitor the console has no template."""

    name = "ports"
    events = "early"

    def __init__(self, options, context):
        super().__init__(options, context)
        self.counts = np.zeros(1 << 16, np.int64)

    def observe(self, connections):
        np.add.at(self.counts, connections["dst_port"], 1)
        return ()

    def monitor(self):
        ports = np.argsort(-self.counts)[:4].tolist()
        port_rows = [{"port": port, "connections": int(self.counts[port])} for port in ports]
        return {"connections_seen": int(self.counts.sum()), "busiest_ports": port_rows}


def write_scenario(directory, networks=GEOIP_NETWORKS):
    """Write the input files to `directory`. Return the capture's path and the configuration text."""
    flood = scenarios.generate_spoofed_syns(np.random.default_rng(1), 6000, 5)
    flood["time"] += 9000 * 10**6
    capture = write_pcap(directory / "day.pcap", merge_by_time(scenarios.generate_demo_traffic(), flood))
    records = {
        network: {
            "country": {"iso_code": country},
            "autonomous_system_number": asn,
            "autonomous_system_organization": owner,
        }
        for network, (country, asn, owner) in networks.items()
    }
    config = f"""
        incidents.quiet_minutes = 2880
        origin = {{ databases = ["{write_mmdb(directory / "origin.mmdb", records)}"], domestic = ["US"] }}
        suppress = [{{ sources = ["203.0.113.20"], reason = "uptime monitor" }}]
        algorithms.ports.import = "tests.web.scenario:PortCounter"
    """
    return capture, config
