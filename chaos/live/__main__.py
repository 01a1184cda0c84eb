"""`python -m chaos.live`"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from transformers.utils.logging import disable_progress_bar

from chaos.live.hosts import NoNamespaces
from chaos.live.report import print_report
from chaos.live.scenarios import SCENARIOS, Options, run
from kvrelay.protocol.errors import OperatorError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def live(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[SCENARIO]...", help=f"{', '.join(SCENARIOS)}. Default: all.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A hub name or a folder. Default: a small random Llama.")] = None,
    transfer: Annotated[
        str, typer.Option(help="local, mooncake or nixl. partitions crosses hosts, so it takes nixl for local.")
    ] = Options.transfer,
    tp: Annotated[int, typer.Option(help="Tensor-parallel ranks of each node.", min=1)] = Options.tp,
    requests: Annotated[int, typer.Option(help="For failures and corruption.", min=1)] = Options.requests,
    minutes: Annotated[
        float, typer.Option(help="For the other scenarios. partitions finishes its round of five cuts.", min=0.01)
    ] = Options.minutes,
    every: Annotated[float, typer.Option(help="Seconds between injected faults.", min=1)] = Options.every,
    seed: Annotated[int, typer.Option(help="For prompts and injected faults.", min=0)] = Options.seed,
) -> None:
    """Run scenarios against real kvrelay processes under load, and compare every answer with transformers."""
    if unknown := set(names or ()) - SCENARIOS.keys():
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(SCENARIOS)}")
    disable_progress_bar()
    options = Options(model=model, transfer=transfer, tp=tp, requests=requests, minutes=minutes, every=every, seed=seed)
    logs = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    print(f"The cluster's logs, which also show the injected faults, are in {logs}", flush=True)
    failed = False
    for name in dict.fromkeys(names or SCENARIOS):
        try:
            outcome = run(SCENARIOS[name], options, logs)
        except (OperatorError, NoNamespaces) as error:
            print(f"FAILED: {name}: {error}", file=sys.stderr)
            failed = True
        else:
            print_report(outcome)
            failed |= bool(outcome.problems())
    raise typer.Exit(int(failed))


app(prog_name="python -m chaos.live")
