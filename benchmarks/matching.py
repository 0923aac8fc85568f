"""How many random sequences of ordinary and %%ddp cells give what a plain notebook gives. None may differ in silence.

python benchmarks/matching.py [SEQUENCES]
"""

import collections
import sys

from common import kernel

import cell_sequences  # isort: skip  # It is in tests/, which `common` puts on the path.


def main(count=500):
    outcomes = collections.Counter()
    with kernel(CUDA_VISIBLE_DEVICES="") as notebook:
        for seed in range(count):
            try:
                outcomes[cell_sequences.compare(notebook, cell_sequences.generate(seed))] += 1
            except AssertionError as error:
                outcomes["fails"] += 1
                print(f"Seed {seed}: {error}")
    for outcome in ("matches", "cured", "says so", "fails"):
        print(f"{outcome:8} {outcomes[outcome]:5} {outcomes[outcome] / count:4.0%}")
    if outcomes["fails"]:
        sys.exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
