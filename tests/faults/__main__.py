"""`python -m tests.faults SEED` traces one run, and `FIRST LAST` tries a range of seeds."""

import argparse
import sys
import time
from collections import Counter

from tests.faults.run import run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--gangs", action="store_true", help="most tasks span several nodes")
    arguments = parser.parse_args()
    if arguments.last is None:
        run(arguments.first, print, arguments.gangs)
        return 0
    seen, tried, failed = Counter(), 0, 0
    try:
        for seed in range(arguments.first, arguments.last + 1):
            try:
                seen += run(seed, gangs=arguments.gangs)
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {error!r}", flush=True)
            tried += 1
    except KeyboardInterrupt:
        print("interrupted")
    print(", ".join(f"{what}: {count:,}" for what, count in sorted(seen.items())))
    print(f"{failed:,} of {tried:,} seeds failed, in {time.process_time():.0f} s of CPU")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
