"""A generated week of an office, as connection records: benign look-alikes and planted attacks."""

from typing import NamedTuple

import numpy as np

from cisa.records import ICMP, UDP, Outcome, Records
from cisa.synthetic.connections import build_connections, sample_periodic_times
from cisa.synthetic.traffic import hosts, merge_by_time

DAY = 86_400
HOUR = 3600
MEGABYTE = 1_000_000
DAY_COUNT = 7
WORKDAY_COUNT = 5
RESOLVER = "10.2.0.53"
UNANSWERED = {"outcome": Outcome.UNANSWERED, "src_bytes": 180, "dst_bytes": 0}


class Attack(NamedTuple):
    description: str
    label: str
    source: str
    connections: Records


class Office:
    """The hosts of the office and their software. Workstations are on from about 8:00 to 18:00."""

    def __init__(self, rng, host_count):
        self.rng = rng
        self.host_count = host_count
        self.clients = hosts("10.1.0.1", np.arange(host_count))
        # A third of the hosts run niche software. Vendors have Zipf popularity, so most have few users.
        user_count = host_count // 3
        vendor_count = host_count // 10
        weights = 1 / np.arange(1, vendor_count + 1)
        self.niche_users = rng.choice(host_count, user_count, replace=False)
        self.niche_vendors = rng.choice(vendor_count, user_count, p=weights / weights.sum())
        self.vendor_periods = rng.choice([30, 60, 120, 300, 600, 900, 1800, 3600], vendor_count)
        self.vendor_jitters = rng.choice([0.001, 0.2], vendor_count, p=[0.85, 0.15])
        self.vendor_ports = rng.choice([443, 80, 8883, 7443], vendor_count, p=[0.8, 0.05, 0.05, 0.1])
        self.vendor_first_days = np.where(rng.random(vendor_count) < 0.1, rng.integers(1, 5, vendor_count), 0)

    def generate_day(self, day):
        start = day * DAY
        parts = [*self._generate_background(start), *self._generate_operations(start)]
        if day < WORKDAY_COUNT:
            parts += [*self._generate_user_traffic(start), *self._generate_niche_polling(day)]
        return merge_by_time(*parts)

    def _sample_polls(self, clients, start, seconds, period, jitter=0.001):
        """Return the times and clients of periodic calls, with a random phase per client."""
        count = int(seconds // period)
        intervals = period * self.rng.uniform(1 - jitter, 1 + jitter, (len(clients), count))
        times = start + intervals.cumsum(axis=1) - self.rng.uniform(0, period, (len(clients), 1))
        return times.ravel().clip(max=start + seconds - 1), clients.repeat(count, axis=0)

    def _sample_work(self, start, per_host):
        count = int(per_host * self.host_count)
        times = start + self.rng.uniform(8 * HOUR, 18 * HOUR, count)
        return times, self.clients[self.rng.integers(0, self.host_count, count)]

    def _sample_sizes(self, count, median, sigma=1.5):
        return self.rng.lognormal(np.log(median), sigma, count).clip(500, 2e9)

    def _generate_background(self, start):
        rng = self.rng
        times, clients = self._sample_polls(
            self.clients, start, DAY, 1800, 0.2
        )  # an updater behind round-robin DNS
        yield build_connections(rng, times, clients, hosts("192.0.2.1", rng.integers(0, 8, len(times))), 443)
        times, clients = self._sample_polls(self.clients, start, DAY, 1800)  # push keep-alives on one socket
        yield build_connections(rng, times, clients, "192.0.2.20", 5223, src_port=50000)
        times, clients = self._sample_polls(self.clients, start, DAY, 2048)
        sizes = {"src_bytes": 76, "dst_bytes": 76}
        yield build_connections(
            rng, times, clients, hosts("100.64.0.1", clients[:, 1] % 900), 123, proto=UDP, **sizes
        )
        times, clients = self._sample_polls(
            self.clients[:200], start, DAY, 300
        )  # telemetry that the firewall blocks
        yield build_connections(rng, times, clients, "192.0.2.30", 443, **UNANSWERED)

    def _generate_operations(self, start):
        rng = self.rng
        servers = hosts("10.2.1.1", np.arange(60))
        times, targets = self._sample_polls(
            servers, start, DAY, 300
        )  # a monitor: ping, banner check and login
        pings = {"src_port": 8, "src_bytes": 420, "dst_bytes": 420, "src_packets": 5, "dst_packets": 5}
        yield build_connections(rng, times, "10.2.0.9", targets, 0, proto=ICMP, **pings)
        yield build_connections(
            rng, times, "10.2.0.9", targets, 22, src_bytes=330, dst_bytes=380, duration=0.02
        )
        yield build_connections(rng, times + 1, "10.2.0.10", targets, 22, src_bytes=3600, duration=0.4)
        times = start + HOUR + 60 * np.arange(60)  # nightly backups, inside and off-site
        yield build_connections(rng, times, "10.2.0.11", servers, 22, dst_bytes=self._sample_sizes(60, 2e8))
        sizes = self._sample_sizes(20, 3e8, 0.3)
        yield build_connections(
            rng, times[:20] + HOUR, "10.2.0.11", "192.0.2.40", 443, src_bytes=sizes, dst_bytes=sizes / 50
        )
        times, cameras = self._sample_polls(hosts("10.3.0.1", np.arange(3)), start, DAY, 600, 0.01)
        yield build_connections(
            rng, times, cameras, "192.0.2.50", 443, src_bytes=3e7, dst_bytes=6e5, duration=590
        )
        times, targets = self._sample_polls(
            self.clients, start + 2 * HOUR, HOUR, HOUR
        )  # inventory over WinRM
        yield build_connections(rng, times, "10.2.0.12", targets, 5985, src_bytes=30_000, dst_bytes=90_000)

    def _generate_user_traffic(self, start):
        rng = self.rng
        times, clients = self._sample_work(start, 150)
        sites = hosts("198.18.0.0", (130_000 * rng.random(len(times)) ** 6).astype(int))
        sizes = {
            "src_bytes": self._sample_sizes(len(times), 3000),
            "dst_bytes": self._sample_sizes(len(times), 2e4),
        }
        yield build_connections(rng, times, clients, sites, 443, **sizes)
        times, clients = self._sample_work(start, 40)
        sizes = {
            "src_bytes": rng.integers(55, 100, len(times)),
            "dst_bytes": rng.integers(70, 330, len(times)),
        }
        yield build_connections(rng, times, clients, RESOLVER, 53, proto=UDP, **sizes)
        times, clients = self._sample_work(start, 15)  # domain controllers and file servers
        servers = hosts("10.2.0.20", rng.integers(0, 8, len(times)))
        yield build_connections(
            rng, times, clients, servers, 445, dst_bytes=self._sample_sizes(len(times), 6000)
        )
        times, clients = self._sample_work(start, 0.5)  # video calls
        relays = hosts("100.65.0.1", rng.integers(0, 3000, len(times)))
        yield build_connections(rng, times, clients, relays, 3478, proto=UDP, src_bytes=4e8, dst_bytes=6e8)
        for per_host, first_server, server_count in ((0.2, "192.0.2.60", 4), (0.005, "198.18.0.0", 20_000)):
            times, clients = self._sample_work(
                start, per_host
            )  # uploads to cloud storage, and to other sites
            servers = hosts(first_server, rng.integers(0, server_count, len(times)))
            sizes = self._sample_sizes(len(times), 1e7)
            yield build_connections(rng, times, clients, servers, 443, src_bytes=sizes, dst_bytes=sizes / 50)
        times, _ = self._sample_work(start, 2)  # 100 developers with git over SSH
        developers = self.clients[rng.integers(0, 100, len(times))]
        sizes = np.where(rng.random(len(times)) < 0.6, 4200, self._sample_sizes(len(times), 5e4))
        yield build_connections(rng, times, developers, "10.2.0.30", 22, src_bytes=3700, dst_bytes=sizes)
        times, _ = self._sample_work(start, 0.04)  # 10 help-desk staff with remote desktop
        targets = self.clients[rng.integers(0, self.host_count, len(times))]
        staff = hosts("10.4.0.1", rng.integers(0, 10, len(times)))
        yield build_connections(rng, times, staff, targets, 3389, src_bytes=2e5, dst_bytes=9e6, duration=900)

    def _generate_niche_polling(self, day):
        for vendor in np.unique(self.niche_vendors):
            if day >= self.vendor_first_days[vendor]:
                users = self.clients[self.niche_users[self.niche_vendors == vendor]]
                schedule = (self.vendor_periods[vendor], self.vendor_jitters[vendor])
                times, clients = self._sample_polls(users, day * DAY + 8 * HOUR, 10 * HOUR, *schedule)
                server = hosts("100.66.0.1", vendor)
                yield build_connections(self.rng, times, clients, server, self.vendor_ports[vendor])


def generate_attacks(rng):
    """Return attacks that start during the third and fourth day. The inside sources are workstations."""
    attacks = []

    def add_attack(description, label, dst, port, count, period, jitter, source=None, **fields):
        source = source or f"10.1.0.{110 + len(attacks)}"
        times = sample_periodic_times(rng, rng.uniform(2 * DAY, 4 * DAY), count, period, jitter)
        attacks.append(
            Attack(description, label, source, build_connections(rng, times, source, dst, port, **fields))
        )

    guess = {"src_bytes": 2100, "dst_bytes": 2700, "duration": 4}
    neighbours = hosts("10.1.1.1", np.arange(40))
    add_attack("SSH, every 5 s", "brute_force", "10.2.1.5", 22, 300, 5, 0.1, "203.0.113.1", **guess)
    add_attack("SSH, 40 times a day", "brute_force", "10.2.1.6", 22, 40, 2100, 0.5, "203.0.113.2", **guess)
    add_attack(
        "RDP on 40 hosts, every 60 s", "brute_force", neighbours, 3389, 40, 60, 0.5, "203.0.113.3", **guess
    )
    add_attack("Every 60 s on 443, 50% jitter", "beacon", "203.0.113.10", 443, 1000, 60, 0.5)
    add_attack("Every 5 min on 443, no jitter", "beacon", "203.0.113.11", 443, 500, 300, 0.001)
    add_attack("Every 30 s, dead server on 1177", "beacon", "203.0.113.12", 1177, 500, 30, 0.01, **UNANSWERED)
    servers = hosts("203.0.113.20", rng.integers(0, 10, 400))
    add_attack("Every 200 s, 10 servers on 449", "beacon", servers, 449, 400, 200, 0.1)
    sizes = {"src_bytes": 230, "dst_bytes": 290}
    add_attack(
        "DNS through the resolver, 2 a second", "tunnel", RESOLVER, 53, 2000, 0.5, 0.5, proto=UDP, **sizes
    )
    sizes = {"src_bytes": 25 * MEGABYTE, "dst_bytes": MEGABYTE // 2}
    add_attack("500 MB on 443, 25 MB a minute", "exfiltration", "203.0.113.40", 443, 20, 60, 0.5, **sizes)
    add_attack(
        "SMB on 8 hosts, every 2 min", "lateral_movement", neighbours[:8], 445, 8, 120, 0.5, src_bytes=9e4
    )
    return attacks
