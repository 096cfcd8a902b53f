"""Plants each fault in turn, and prints how many steps pass before the guard catches it."""

import argparse
import sys

import tests.conftest  # noqa: F401  (turns the interpreter on where there is no card)
from inductor_ext.entry import register
from tests.planted import campaign
from tests.planted.catalogue import FAULTS


def main():
    parser = argparse.ArgumentParser("python -m tests.planted", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the faults whose names hold one of these")
    parser.add_argument("--graphs", action="store_true", help="under CUDA graphs, which are simulated on a CPU")
    args = parser.parse_args()
    chosen = [each for each in FAULTS if any(word.lower() in each.name.lower() for word in args.words or [""])]
    if not chosen:
        parser.error("no fault's name holds any of these words")
    register()
    escaped = 0
    print("| Fault | Starts with | Error | Steps missed |\n|---|---|---|---|")
    for fault in chosen:
        found = campaign.run(fault, args.graphs)
        escaped += found.is_harmful and found.missed is None
        start = f"large {fault.drift}" if fault.drift else "the run"
        missed = "not caught" if found.missed is None else found.missed
        print(f"| {fault.name} | {start} | {found.error:.2g} | {missed} |", flush=True)
    return int(escaped > 0)


if __name__ == "__main__":
    sys.exit(main())
