"""The `cisa demo` command."""

import json
import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option
lazy from msgspec.structs import replace

from cisa.cli.analyze import HtmlFile, analyze_files
lazy from cisa.config import Incidents, Input, load_config
lazy from cisa.daemon.process import run_process
lazy from cisa.daemon.service import Service
lazy from cisa.synthetic.intrusions import WATCHLIST, generate_intrusions
lazy from cisa.synthetic.pcap import write_pcap
lazy from cisa.synthetic.scenarios import generate_demo_traffic
lazy from cisa.synthetic.traffic import merge_by_time

REPLAY_SECONDS = 20
IDLE_TIMEOUT_MINUTES = 48 * 60  # longer than the generated day, so that its incidents stay open


def run_demo(
    console: Annotated[
        bool, Option("--console", help="Replay it to a daemon, and serve the console.")
    ] = False,
    listen: Annotated[str, Option(metavar="ADDR", help="Where the console listens.")] = "127.0.0.1:9470",
    html_file: HtmlFile = None,
    capture_file: Annotated[
        Path | None, Option("--keep", metavar="FILE", help="Save the capture here.")
    ] = None,
) -> None:
    """Analyse a generated day of clients, scans and intrusions."""
    with TemporaryDirectory() as directory:
        packets = merge_by_time(generate_demo_traffic(), generate_intrusions())
        config_path = _write_config(Path(directory))
        capture_path = str(write_pcap(capture_file or Path(directory, "demo.pcap"), packets))
        if html_file or not console:
            analyze_files([capture_path], html_file=html_file, config_file=config_path)
        if console:
            _serve_console(capture_path, len(packets) / REPLAY_SECONDS, config_path, listen)
        else:
            print(
                "\nTo explore this in the console, run this and open its link:\n",
                file=sys.stderr,
            )
            print(f"    {_format_invocation()} demo --console\n", file=sys.stderr)


def _write_config(directory: Path) -> Path:
    watchlist_path = directory / "watchlist.txt"
    watchlist_path.write_text(WATCHLIST)
    config_path = directory / "cisa.toml"
    config_path.write_text(f"algorithms.watchlist.files = [{json.dumps(str(watchlist_path))}]\n")
    return config_path


def _format_invocation() -> str:
    """Return the shell command that started this program, without its arguments."""
    program = Path(sys.argv[0])
    if program.suffix == ".py":
        return f"{shlex.quote(sys.executable)} -m cisa"
    return shlex.quote(str(program))


def _serve_console(capture_path: str, packets_per_second: float, config_path: Path, listen: str) -> None:
    config = replace(
        load_config(config_path),
        inputs=(Input(replay=capture_path, rate=packets_per_second),),
        incidents=Incidents(quiet_minutes=IDLE_TIMEOUT_MINUTES),
        state_dir=str(config_path.parent),
        listen=listen,
    )
    run_process(lambda: Service(lambda: config, logs_sign_in_url=True))
