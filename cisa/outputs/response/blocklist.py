"""The set of blocked sources with their expiry times. It performs no I/O and reads no clock."""

from collections import Counter, deque
from collections.abc import Container, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from cisa.addresses import Network, is_in_networks, split_address
from cisa.config import Response
from cisa.errors import CisaError, NotFoundError
from cisa.incidents.blocks import Block

RESULTS = ("blocked", "extended", "protected", "over_rate", "list_full", "too_old", "lifted")
_SECONDS_PER_MINUTE = 60


class Blocklist:
    def __init__(self, limits: Response) -> None:
        self.limits = limits
        self.blocks: dict[Network, Block] = {}
        self.exemptions: dict[Network, float] = {}  # until when a lifted source is not blocked again
        self.results = Counter(dict.fromkeys(RESULTS, 0))
        self._recent_start_times: deque[float] = deque()  # of the blocks added in the last minute

    def block_sources(
        self, candidates: Mapping[Network, str], protected: Sequence[Network], now: float
    ) -> list[str]:
        """Try to block `candidates`, which maps sources to incident ids. Return one of `RESULTS` for each."""
        while self._recent_start_times and not 0 <= now - self._recent_start_times[0] < _SECONDS_PER_MINUTE:
            self._recent_start_times.popleft()
        protected_sources = _find_protected_sources(list(candidates), protected)
        results = [
            "protected" if source in protected_sources else self._block_source(source, incident_id, now)
            for source, incident_id in candidates.items()
        ]
        self.results.update(results)
        return results

    def expire_blocks(self, now: float) -> None:
        """Remove expired blocks, and enforce `minutes` and `max_entries`, which a reload may have lowered."""
        max_expiry_time = self._compute_expiry_time(now)
        retained = [
            (
                source,
                block
                if block.is_manual or block.until <= max_expiry_time
                else Block(max_expiry_time, block.incident),
            )
            for source, block in self.blocks.items()
            if block.until > now
        ]
        self.blocks = dict(retained[: self.limits.max_entries])
        exemptions = [(source, until) for source, until in self.exemptions.items() if until > now]
        self.exemptions = dict(exemptions[-self.limits.max_entries :])

    def check_manual_block(self, source: Network, protected: Sequence[Network]) -> None:
        """Raise `CisaError` unless an analyst may block `source`. `per_minute` does not apply."""
        if _find_protected_sources([source], protected):
            raise CisaError(
                f"source: {source} is protected: it is in response.allow, is a special address, "
                "or is this host, one of its gateways or one of its name servers"
            )
        if source not in self.blocks and len(self.blocks) >= self.limits.max_entries:
            raise CisaError(f"the blocklist is full: response.max_entries is {self.limits.max_entries}")

    def get_block(self, source: Network) -> Block:
        """Return the block on exactly `source`, or raise `NotFoundError`."""
        if source in self.blocks:
            return self.blocks[source]
        prefix = next((other for other in self.blocks if source.network_address in other), None)
        hint = f"; {prefix} is" if prefix else ""
        raise NotFoundError(f"{source} is not on the blocklist{hint}")

    def lift_block(self, source: Network, now: float) -> None:
        """Remove a block. New evidence would restore it at once, so `source` is exempt for `minutes`."""
        del self.blocks[source]
        self.exemptions[source] = self._compute_expiry_time(now)

    def is_too_old(self, evidence_time: float, now: float) -> bool:
        """Return whether a block that began at `evidence_time` would have expired by `now`."""
        return self._compute_expiry_time(evidence_time) <= now

    def remove_protected(self, protected: Sequence[Network]) -> None:
        for source in _find_protected_sources(list(self.blocks), protected):
            del self.blocks[source]

    def remove_by_incident(self, incident_ids: Container[str]) -> None:
        self.blocks = {
            source: block
            for source, block in self.blocks.items()
            if block.is_manual or block.incident not in incident_ids
        }

    def _block_source(self, source: Network, incident_id: str, now: float) -> str:
        is_new = source not in self.blocks
        if is_new and source in self.exemptions:
            return "lifted"
        if not is_new and self.blocks[source].is_manual:  # it keeps its reason, and is never shortened
            block = self.blocks[source]
            self.blocks[source] = replace(block, until=max(block.until, self._compute_expiry_time(now)))
            return "extended"
        if is_new:
            if len(self.blocks) >= self.limits.max_entries:
                return "list_full"  # eviction would let spoofed probes remove a real attacker's block
            if len(self._recent_start_times) >= self.limits.per_minute:
                return "over_rate"
            self._recent_start_times.append(now)
        self.blocks[source] = Block(self._compute_expiry_time(now), incident_id)
        return "blocked" if is_new else "extended"

    def _compute_expiry_time(self, now: float) -> float:
        return now + _SECONDS_PER_MINUTE * self.limits.minutes


def _find_protected_sources(sources: Sequence[Network], protected: Sequence[Network]) -> set[Network]:
    """Return the `sources` that lie in a `protected` network, or are a /64 that contains one."""
    addresses = np.array([split_address(source.network_address) for source in sources], np.int64)
    hi, lo = addresses.reshape(-1, 2).T
    inside_mask = is_in_networks(protected, hi, lo)
    protected_prefixes = {
        split_address(network.network_address)[0] for network in protected if network.version == 6
    }
    return {
        source
        for source, is_inside, prefix in zip(sources, inside_mask, hi.tolist(), strict=True)
        if is_inside or (source.num_addresses > 1 and prefix in protected_prefixes)
    }
