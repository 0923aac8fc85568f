"""A notebook with %%ddp gives what it gives without, or says so. `benchmarks/matching.py` runs many more of these."""

import cell_sequences
from harness import EXHAUSTIVE


def test_no_random_sequence_of_cells_differs_in_silence(notebook):
    outcomes = [
        cell_sequences.compare(notebook, cell_sequences.generate(seed)) for seed in range(24 if EXHAUSTIVE else 12)
    ]
    # Lines for everything would pass too.
    assert {"matches", "cured"} <= set(outcomes) and outcomes.count("says so") < len(outcomes) / 2
