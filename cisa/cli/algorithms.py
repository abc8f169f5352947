"""The `cisa algorithms` command."""

import logging
from typing import Annotated, Any

import msgspec
from typer import Option

from cisa.cli.options import AsJson, ConfigFile
from cisa.cli.printing import print_json_lines, print_table
from cisa.errors import CisaError
lazy from cisa.actors.algorithm_actor import FaultPolicy
lazy from cisa.actors.algorithm_set import import_factories
lazy from cisa.algorithms.registry import (
    DEFAULT_ALGORITHMS,
    discover_algorithms,
    load_algorithm_class,
    wrap_plugin_errors,
)
lazy from cisa.config import load_config
lazy from cisa.testing import check

log = logging.getLogger(__name__)

_REGISTRY_KEYS = ("import", "enabled")  # keys of an `[algorithms.NAME]` table that are not options


def list_algorithms(
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    check_contract: Annotated[
        bool, Option("--check", help="Test the enabled algorithms against the contract.")
    ] = False,
) -> None:
    """List the built-in, installed and configured algorithms."""
    config = load_config(config_file)
    tables = config.algorithms
    enabled_factories = import_factories(tables, FaultPolicy(config.stall_seconds))
    configured_paths = {name: table["import"] for name, table in tables.items() if "import" in table}
    import_paths = discover_algorithms() | configured_paths
    rows = [
        _describe_algorithm(name, import_path, is_enabled=name in enabled_factories)
        for name, import_path in import_paths.items()
    ]
    if as_json:
        print_json_lines(rows)
    else:
        print_table(("NAME", "STATE", "KEY", "WHAT IT DOES"), map(_format_row, rows))
    if check_contract:
        for name in enabled_factories:
            options = {key: value for key, value in tables.get(name, {}).items() if key not in _REGISTRY_KEYS}
            with wrap_plugin_errors(name):
                check(import_paths[name], **options)
            log.info("%s passed the contract check", name)


def _describe_algorithm(name: str, import_path: str, *, is_enabled: bool) -> dict[str, Any]:
    """Return the JSON object for one algorithm. Its summary is the first paragraph of its docstring."""
    row = {"name": name, "enabled": is_enabled, "default": name in DEFAULT_ALGORITHMS, "import": import_path}
    try:
        algorithm_class = load_algorithm_class(import_path)
    except (CisaError, SystemExit) as error:  # a broken, disabled plugin must not hide the other algorithms
        return row | {"key": None, "summary": f"Broken: {error}", "options": {}}
    options = {
        option.encode_name: None if option.default is msgspec.NODEFAULT else option.default
        for option in msgspec.structs.fields(algorithm_class.Options)
    }
    first_paragraph = (algorithm_class.__doc__ or "").strip().partition("\n\n")[0]
    summary = " ".join(first_paragraph.split())
    return row | {"key": algorithm_class.key, "summary": summary, "options": options}


def _format_row(row: dict[str, Any]) -> tuple[str, ...]:
    return row["name"], "on" if row["enabled"] else "off", row["key"] or "-", row["summary"]
