"""The `cisa models` and `cisa feedback` commands, which are clients of a running daemon."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cisa.cli.client import DaemonAddress, TokenFile, fetch_json
from cisa.cli.options import AsJson, ConfigFile
from cisa.cli.printing import print_json_lines, print_table
from cisa.errors import CisaError

POLL_INTERVAL_SECONDS = 0.5

models_app = typer.Typer(
    help="Build a model from a running daemon's stored connections and resolved incidents.",
    no_args_is_help=True,
)


@dataclass(frozen=True)
class _Client:
    config_file: Path | None
    listen: str | None
    token_file: Path | None

    def fetch_state(self) -> Any:
        return fetch_json("/api/models", self.config_file, self.listen, self.token_file)

    def run_action(self, action: str, body: dict[str, Any] | None = None) -> Any:
        path = f"/api/models/{action}"
        return fetch_json(path, self.config_file, self.listen, self.token_file, "POST", body or {})

    def run_job(self, action: str, body: dict[str, Any], result_key: str) -> Any:
        """Start a job, and return the state after it."""
        state = self.run_action(action, body)
        while state["step"]:
            time.sleep(POLL_INTERVAL_SECONDS)
            state = self.fetch_state()
        if state["error"] or not state[result_key]:
            raise CisaError(state["error"] or "the job was cancelled")
        return state


def _print_draft(draft: dict[str, Any]) -> None:
    counts = ", ".join(f"{count:,} {name}" for name, count in draft["class_counts"].items())
    print(
        f"{draft['since'][:19]} to {draft['until'][:19]}: {counts}; {draft['unlabelled_count']:,} left out.\n"
    )
    rows = (
        ("yes" if feature["is_selected"] else "no", feature["name"], feature["description"])
        for feature in draft["features"]
    )
    print_table(("SELECTED", "FEATURE", "MEANING"), rows)


def _format_score(name: str, score: dict[str, Any]) -> tuple[object, ...]:
    return (
        name,
        f"{score['detected_count']:,} of {score['attack_count']:,}",
        f"{score['false_alarm_count']:,} of {score['normal_count']:,}",
        score["flagged_host_count"],
        score["feature_cost"],
    )


def _print_models(state: dict[str, Any], max_count: int | None = None) -> None:
    rows = []
    for model in state["models"][:max_count]:
        rows.append(_format_score(f"model {model['id']}", model["score"]))
        if model["running_score"]:
            rows.append(_format_score(f"  against {model['running_name']}", model["running_score"]))
    if rows:
        print_table(
            ("MODEL", "ATTACKS DETECTED", "FALSE ALARMS", "BENIGN HOSTS FLAGGED", "FEATURE COST"), rows
        )
    print(f"Running: {state['running'] or 'no model'}.")
    if state["notice"] and state["models"]:
        print(state["notice"])


@models_app.command("mine")
def mine_history(
    since: Annotated[str | None, Option(metavar="TIME", help="The start of the range, in RFC 3339.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The end of the range.")] = None,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Mine a time range, and list the candidate features."""
    client = _Client(config_file, listen, token_file)
    _print_draft(client.run_job("mine", {"since": since, "until": until}, "draft")["draft"])


@models_app.command("train")
def train_draft(
    added_names: Annotated[
        list[str] | None, Option("--add", metavar="FEATURE", help="Select this feature too.")
    ] = None,
    dropped_names: Annotated[
        list[str] | None, Option("--drop", metavar="FEATURE", help="Leave out this feature.")
    ] = None,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Train on the mined range, and compare the model with the running one."""
    client = _Client(config_file, listen, token_file)
    draft = client.fetch_state()["draft"] or {"features": []}
    names = {feature["name"] for feature in draft["features"] if feature["is_selected"]}
    if unselected_names := set(dropped_names or ()) - names:
        raise CisaError(f"--drop must name a selected feature, got {min(unselected_names)!r}")
    names = names.union(added_names or ()).difference(dropped_names or ())
    _print_models(client.run_job("train", {"features": sorted(names)}, "models"), 1)


@models_app.command("list")
def list_models(
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """List the mined features and the built models."""
    state = _Client(config_file, listen, token_file).fetch_state()
    if as_json:
        print_json_lines([state])
        return
    if state["draft"]:
        _print_draft(state["draft"])
        print()
    _print_models(state)
    if state["step"]:
        print(f"{state['step'].capitalize()} is in progress.")


@models_app.command("activate")
def activate_model(
    model_id: Annotated[int, Argument(metavar="ID", min=1)],
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Run a built model, now and after a restart."""
    _print_models(_Client(config_file, listen, token_file).run_action(f"{model_id}/activate"), 0)


@models_app.command("rollback")
def roll_back_model(
    config_file: ConfigFile = None, listen: DaemonAddress = None, token_file: TokenFile = None
) -> None:
    """Undo the last activation."""
    state = _Client(config_file, listen, token_file).run_action("rollback")
    print(f"Running: {state['running'] or 'no model'}.")


@models_app.command("cancel")
def cancel_job(
    config_file: ConfigFile = None, listen: DaemonAddress = None, token_file: TokenFile = None
) -> None:
    """Stop the mining or training that is in progress."""
    _Client(config_file, listen, token_file).run_action("cancel")


def show_feedback(
    reset: Annotated[bool, Option("--reset", help="Forget every example.")] = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Show or reset what a running daemon has learnt from resolved incidents."""
    path, method = ("/api/feedback/reset", "POST") if reset else ("/api/feedback", "GET")
    if rows := fetch_json(path, config_file, listen, token_file, method):
        cells = ((row["class"], row["true_positives"], row["false_positives"]) for row in rows)
        print_table(("CLASS", "MARKED TRUE", "MARKED FALSE"), cells)
    else:
        print("The feedback classifier has no examples.")
