"""The blocks that are in force, as incidents, verdicts and alerts show them. The responder decides them."""

import ipaddress
from collections.abc import Mapping
from typing import cast

from msgspec import Struct

from cisa.bus.messages import Finding
from cisa.incidents.verdicts import RenderedBlock, Verdict, format_seconds

IPV6_PREFIX_LENGTH = 64  # the only prefix length that is blocked as a whole


class Block(Struct, frozen=True, omit_defaults=True):
    """One blocklist entry. The field names are stored in `blocks.json`."""

    until: float  # seconds since the epoch
    incident: str  # the id of the incident that caused it, or that an analyst named; may be empty
    reason: str | None = None  # set only for a block that an analyst added

    @property
    def is_manual(self) -> bool:
        return self.reason is not None


def render_block(source: str, block: Block, *, is_dry_run: bool) -> RenderedBlock:
    return {
        "source": source,
        "until": format_seconds(block.until),
        "incident": block.incident or None,
        "manual": block.is_manual,
        "reason": block.reason,
        "dry_run": is_dry_run,
    }


class ActiveBlocks:
    """The published blocklist, by address or /64. One thread replaces it, and any thread reads it."""

    def __init__(self) -> None:
        self._state: tuple[Mapping[str, Block], bool] = ({}, False)

    def replace_blocks(self, blocks: Mapping[str, Block], *, is_dry_run: bool) -> list[RenderedBlock]:
        """Adopt `blocks`, which must not change afterwards. Return those that were not enforced before."""
        old_blocks, was_dry_run = self._state
        self._state = (blocks, is_dry_run)
        if is_dry_run:
            return []
        return [
            render_block(source, block, is_dry_run=False)
            for source, block in blocks.items()
            if was_dry_run or source not in old_blocks
        ]

    def list_blocks(self, offset: int, limit: int) -> tuple[list[RenderedBlock], int]:
        """Return a page of blocks, newest first, and their total number."""
        blocks, is_dry_run = self._state
        sources = list(reversed(list(blocks)))[offset : offset + limit]
        return [render_block(source, blocks[source], is_dry_run=is_dry_run) for source in sources], len(
            blocks
        )

    def find_blocks(self, *subjects: str) -> list[RenderedBlock]:
        """Return the blocks on `subjects` and on the /64 prefixes that contain them."""
        blocks, is_dry_run = self._state
        if not blocks:
            return []
        sources = dict.fromkeys(subjects)
        for subject in subjects:
            if ":" in subject and "/" not in subject:
                sources[str(ipaddress.ip_network((subject, IPV6_PREFIX_LENGTH), strict=False))] = None
        return [
            render_block(source, blocks[source], is_dry_run=is_dry_run)
            for source in sources
            if source in blocks
        ]

    def find_finding_blocks(self, finding: Finding) -> list[RenderedBlock]:
        """Return the blocks on the source of `finding`, or on its members."""
        subjects = finding.members or (finding.subject,)
        return [] if finding.kind == "target" else self.find_blocks(*subjects)

    def annotate_verdict[V: Verdict](self, verdict: V) -> V:
        """Set `blocks` in `verdict` if its source, or one of its members, is blocked. Return `verdict`."""
        subjects = cast("list[str]", verdict.get("members")) or [verdict["source"]]
        if verdict.get("kind") != "target" and (blocks := self.find_blocks(*subjects)):
            verdict["blocks"] = blocks
        return verdict
