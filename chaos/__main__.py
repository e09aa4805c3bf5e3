"""`python -m chaos`: a round on each store, then one without fencing, which has to fail."""

import argparse
import asyncio
import math
import random

from chaos.faults import SERVERS
from chaos.rounds import run_round

UNFENCED_FAULTS = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--faults", type=int, default=1000, help="for each store")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--seconds", type=float, default=math.inf, help="at most, for each store")
    options = parser.parse_args()
    print(f"Seed {options.seed}", flush=True)
    passed = True
    for store in options.stores:
        report = asyncio.run(
            run_round(store, options.faults, options.seed, seconds=options.seconds)
        )
        print(f"\n{report}\n{report.examples()}", flush=True)
        control = asyncio.run(run_round(store, UNFENCED_FAULTS, options.seed, fenced=False))
        print(f"Without fencing, where the checker must find violations, {control}", flush=True)
        passed &= not report.violations and bool(control.violations)
    print("\nPassed." if passed else "\nFAILED.")
    return not passed


if __name__ == "__main__":
    raise SystemExit(main())
