"""The `kvrelay` command. Each subcommand imports what it needs only when it runs, as torch alone takes seconds."""

import resource
import sys
from io import TextIOWrapper

import typer

from kvrelay import __version__
from kvrelay.cli import bench, check, clients, doctor, plan, serve, serve_command
from kvrelay.cli.flags import FlagCommand, with_flags
from kvrelay.launch.child import die_with_parent, exit_now
from kvrelay.protocol.errors import OperatorError

_SERVERS = serve.bootstrap, serve.router, serve.node_command("prefill"), serve.node_command("decode")
_TOOLS = clients.chat, clients.status, doctor.doctor, check.check, bench.bench, plan.plan
_VARIABLES = "Each flag but --config is also a variable: --some-flag is KVRELAY_SOME_FLAG."

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("serve", cls=serve_command.ServeCommand, help=serve_command.HELP, epilog=_VARIABLES)(with_flags(serve.up))
for command in (serve.up, *_SERVERS, *_TOOLS):
    app.command(cls=FlagCommand, epilog=_VARIABLES)(with_flags(command))


@app.callback(invoke_without_command=True)
def kvrelay(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """An LLM serving cluster that runs prefill and decode on different nodes."""
    if version:
        print(f"kvrelay {__version__}")
        raise typer.Exit


def main() -> None:
    die_with_parent()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (hard_limit, hard_limit)
    )  # the usual 1,024 are too few for clients and nodes
    if isinstance(sys.stdout, TextIOWrapper):  # None if it was closed
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="kvrelay")
    except OperatorError as error:
        exit_now(str(error))
