"""`python -m tests.simulated_gpu COMMAND...` runs a command that sees the simulated GPUs."""

import os
import subprocess
import sys

from . import environment, lacking

if len(sys.argv) < 2:
    sys.exit(__doc__)
if missing := lacking():
    sys.exit(f"The simulated GPUs need {missing}.")
sys.exit(subprocess.run(sys.argv[1:], env=os.environ | environment()).returncode)
