"""Simulate a range of seeds. Exits 1 if a guarantee failed, or if a break went unnoticed."""

import argparse
import gc
import os
import sys
from collections import Counter

from simulation.breaks import BREAKS
from simulation.scenario import first_to_object, report, simulate, sweep


def main():
    parser = argparse.ArgumentParser("python -m simulation", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--real", action="store_true", help="use real processes and SIGKILL")
    mode.add_argument("--sweep", action="store_true", help="crash at each point in turn")
    mode.add_argument("--breaks", action="store_true", help="break the engine in three ways")
    parser.add_argument("--notes", action="store_true", help="print all that the oracle heard")
    options = parser.parse_args()
    seeds = range(options.first, options.first + 1 if options.end is None else options.end)
    return try_breaks(seeds) if options.breaks else try_seeds(seeds, options)


def try_breaks(seeds):
    missed = False
    for name, (broken, row) in BREAKS.items():
        with broken():
            world = first_to_object(seeds, row)
        print(f"{name}: {report(world, row) if world else 'not noticed'}")
        missed |= world is None
    return missed


def try_seeds(seeds, options):
    counts, checks, scenarios, failed = Counter(), Counter(), 0, 0
    for seed in range(10 if options.real else 0):
        simulate(seed)  # or each forked process would import what wakelog loads late
    gc.freeze()
    for seed in seeds:
        for world in sweep(seed) if options.sweep else [simulate(seed, real=options.real)]:
            counts += world.oracle.counts
            checks += world.oracle.checks
            scenarios += 1
            if options.notes:
                print(*world.notes, sep="\n")
            if world.oracle.objections:
                failed += 1
                print(report(world), flush=True)
        if (seed + 1) % 500 == 0:
            print(f"Up to seed {seed}, {failed} failed", file=sys.stderr)
    for title, counter in (("What happened", counts), ("Checks", checks)):
        print(title, *(f"{n:>10,}  {what}" for what, n in sorted(counter.items())), sep="\n")
    print(f"{scenarios:,} scenarios, {failed:,} failed, {sum(os.times()[:4]):.0f} s of CPU")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
