"""`python -m chaos.sim`"""

import logging
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Annotated

import typer

from chaos.sim.planted import BUGS, planted
from chaos.sim.scenario import run_seed


def main(
    seeds: Annotated[int, typer.Option(help="How many to run.", min=1)] = 1000,
    first: Annotated[int, typer.Option(help="The seed to begin with.")] = 0,
    replay: Annotated[int | None, typer.Option(help="Run this seed alone, and print all that happens.")] = None,
    plant: Annotated[str | None, typer.Option(help=f"Plant a bug first: {', '.join(BUGS)}.")] = None,
) -> None:
    """Run seeded fault scenarios against the real logic on virtual time. Exits with 1 if an invariant breaks."""
    if plant and plant not in BUGS:
        raise typer.BadParameter(f"choose from {', '.join(BUGS)}", param_hint="--plant")
    logging.disable()
    if replay is not None:
        with planted(plant) if plant else nullcontext():
            run_seed(replay, print)
        return
    total, failed = Counter[str](), 0
    with ProcessPoolExecutor() as processes:
        chosen = range(first, first + seeds)
        for seed, result in zip(chosen, processes.map(partial(_attempt, plant), chosen, chunksize=20), strict=True):
            if isinstance(result, str):
                failed += 1
                print(f"seed {seed}: {result}", flush=True)
            else:
                total += result
    for name, times in sorted(total.items()):
        print(f"{times:12,}  {name}")
    print(f"{seeds - failed:,} of {seeds:,} seeds passed" + ("; see one again with --replay SEED" if failed else ""))
    raise typer.Exit(bool(failed))


def _attempt(plant: str | None, seed: int) -> Counter[str] | str:
    with planted(plant) if plant else nullcontext():
        try:
            return run_seed(seed)
        except Exception as error:  # a crash of the real code is a finding too
            return repr(error)


if __name__ == "__main__":
    typer.run(main)
