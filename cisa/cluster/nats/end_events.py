"""The words in the description of a worker's consumer that tell sensors which end events to send."""

from collections.abc import Iterable

from cisa.inputs.table.ring import EndEvents

_FLAG_BY_WORD = {"ends": EndEvents.ALL, "sessions": EndEvents.SESSIONS}


def format_end_events(needs: Iterable[int]) -> str:
    """Format the union of the `EndEvents` flags in `needs`."""
    words = {word for flags in needs for word, flag in _FLAG_BY_WORD.items() if flags & flag}
    return " ".join(sorted(words))


def parse_end_events(descriptions: list[str]) -> int:
    """Return the flags that any of `descriptions` names. Without a consumer yet, return every flag."""
    words = " ".join(descriptions).split() if descriptions else _FLAG_BY_WORD
    return sum(flag for word, flag in _FLAG_BY_WORD.items() if word in words)
