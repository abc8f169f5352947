"""The command table. Command modules import their dependencies lazily, which keeps start-up fast."""

from collections.abc import Callable

import typer

from cisa.cli.adapt import run_adaptation
from cisa.cli.algorithms import list_algorithms
from cisa.cli.analyze import analyze_files
from cisa.cli.blocks import blocks_app
from cisa.cli.compile import compile_kernels
from cisa.cli.connections import print_connections
from cisa.cli.demo import run_demo
from cisa.cli.evaluate import run_evaluation
from cisa.cli.explain import explain_source
from cisa.cli.export import export_model
from cisa.cli.incidents import list_incidents
from cisa.cli.mine import mine_patterns
from cisa.cli.models import models_app, show_feedback
from cisa.cli.novelty import score_novelty
from cisa.cli.predict import predict_classes
from cisa.cli.run import run_daemon
from cisa.cli.status import show_status
from cisa.cli.train import run_training

# In the order of `cisa --help`. A function's docstring is the help text of its command.
COMMANDS: dict[str, Callable[..., None]] = {
    "analyze": analyze_files,
    "connections": print_connections,
    "run": run_daemon,
    "status": show_status,
    "incidents": list_incidents,
    "feedback": show_feedback,
    "explain": explain_source,
    "novelty": score_novelty,
    "algorithms": list_algorithms,
    "demo": run_demo,
    "compile": compile_kernels,
    "mine": mine_patterns,
    "train": run_training,
    "predict": predict_classes,
    "evaluate": run_evaluation,
    "adapt": run_adaptation,
    "export": export_model,
}

app = typer.Typer(
    help="Who is scanning or attacking us, and how sure are we?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name, function in COMMANDS.items():
    app.command(name)(function)
app.add_typer(blocks_app, name="blocks")
app.add_typer(models_app, name="models")
