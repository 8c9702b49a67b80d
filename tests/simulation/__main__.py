"""Simulate a range of seeds. Exits 1 if a guarantee failed, or if a break went unnoticed."""

import argparse
import functools
import gc
import os
import sys
from collections import Counter
from multiprocessing import get_context

from simulation.breaks import BREAKS
from simulation.scenario import first_to_object, report, simulate, sweep

_SEEDS_IN_A_BLOCK = 250


def main():
    parser = argparse.ArgumentParser("python -m simulation", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--real", action="store_true", help="use real processes and SIGKILL")
    mode.add_argument("--sweep", action="store_true", help="crash at each point in turn")
    mode.add_argument("--breaks", action="store_true", help="break the engine in three ways")
    parser.add_argument("--notes", action="store_true", help="print all that the oracle heard")
    parser.add_argument("--processes", type=int, default=1, help="how many to share the seeds")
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


def try_block(options, seeds):
    """Give what happened, what was checked, and how many scenarios there were and have failed."""
    counts, checks, totals = Counter(), Counter(), Counter()
    for seed in seeds:
        for world in sweep(seed) if options.sweep else [simulate(seed, real=options.real)]:
            counts += world.oracle.counts
            checks += world.oracle.checks
            totals.update(scenarios=1, failed=bool(world.oracle.objections))
            if options.notes:
                print(*world.notes, sep="\n", flush=True)
            if world.oracle.objections:
                print(report(world), flush=True)
    return counts, checks, totals


def try_seeds(seeds, options):
    counts, checks, totals = Counter(), Counter(), Counter()
    for seed in range(10 if options.real or options.processes > 1 else 0):
        simulate(seed)  # or each forked process would import what wakelog loads late
    gc.freeze()
    blocks = [seeds[at : at + _SEEDS_IN_A_BLOCK] for at in range(0, len(seeds), _SEEDS_IN_A_BLOCK)]
    # Each block gets a new process, since its caches keep about 40 kB of every seed's programs.
    with get_context("fork").Pool(options.processes, maxtasksperchild=1) as pool:
        each = pool.imap if options.processes > 1 else map
        results = each(functools.partial(try_block, options), blocks)
        for block, found in zip(blocks, results, strict=True):
            for counter, more in zip((counts, checks, totals), found, strict=True):
                counter += more
            if len(blocks) > 1:
                print(f"Up to seed {block[-1]}, {totals['failed']} failed", file=sys.stderr)
    for title, counter in (("What happened", counts), ("Checks", checks)):
        print(title, *(f"{n:>10,}  {what}" for what, n in sorted(counter.items())), sep="\n")
    seconds = sum(os.times()[:4])
    print(f"{totals['scenarios']:,} scenarios, {totals['failed']:,} failed, {seconds:.0f} s of CPU")
    return totals["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
