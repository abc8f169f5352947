"""Static validation of an algorithm's declarations against the plugin contract."""

from collections.abc import Sequence

from cisa.algorithms.contract import Algorithm, Feature
from cisa.bus.validation import MAX_NAME_LENGTH
from cisa.errors import CisaError

MAX_MODIFIERS = 16
ALLOWED_VALUES = {"key": ("source", "target", "global"), "events": (None, "early", "end", "both", "sessions")}


def check_declarations(algorithm: Algorithm) -> None:
    """Raise `CisaError` if a declaration of `algorithm` is invalid or contradicts another."""
    _check_values(algorithm)
    _check_consistency(algorithm)


def _check_name(attribute: str, name: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise CisaError(
            f"a name in `{attribute}` must be a str of 1 to {MAX_NAME_LENGTH} printable characters, "
            f"got {name!r:.80}"
        )


def _check_values(algorithm: Algorithm) -> None:
    for attribute in ("classes", "alerts", "reports", "modifiers", "features"):
        value = getattr(algorithm, attribute)
        item_types = (str, Feature) if attribute == "features" else str
        is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
        if not is_sequence or not all(isinstance(item, item_types) for item in value):
            raise CisaError(f"`{attribute}` must be a tuple of names, got {value!r}")
        for item in value:
            _check_name(attribute, item.name if isinstance(item, Feature) else item)
    for attribute, choices in ALLOWED_VALUES.items():
        value = getattr(algorithm, attribute)
        if value not in choices:
            raise CisaError(f"`{attribute}` must be one of {', '.join(map(repr, choices))}, got {value!r}")
    if not isinstance(algorithm.min_attempts, int) or algorithm.min_attempts < 1:
        raise CisaError(f"`min_attempts` must be an integer >= 1, got {algorithm.min_attempts!r}")
    if len(algorithm.modifiers) > MAX_MODIFIERS:
        raise CisaError(
            f"`modifiers` must have at most {MAX_MODIFIERS} items, got {len(algorithm.modifiers)}"
        )


def _check_consistency(algorithm: Algorithm) -> None:
    def overrides_any(*methods: str) -> bool:
        return any(getattr(type(algorithm), name) is not getattr(Algorithm, name) for name in methods)

    if undeclared := set(algorithm.alerts) - set(algorithm.classes):
        raise CisaError(f"`alerts` names {', '.join(sorted(undeclared))}, which is not in `classes`")
    if algorithm.classes and not overrides_any("judge"):
        raise CisaError("the algorithm declares `classes`, but has no `judge` method")
    if algorithm.events and not overrides_any("observe", "observe_ends"):
        raise CisaError(
            f"the algorithm declares `events` = {algorithm.events!r}, but has no `observe` method"
        )
    if not algorithm.classes and not algorithm.events:
        raise CisaError("the algorithm declares neither `classes` nor `events`, so it would never be called")
    if algorithm.classes and algorithm.key == "target":
        raise CisaError('`key` must be "source" or "global" if `classes` is declared, got "target"')
    if overrides_any("save") != overrides_any("load"):
        raise CisaError("the algorithm must define both `save` and `load`, or neither")
