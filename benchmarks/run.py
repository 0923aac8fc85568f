"""Run every benchmark, or those that are named."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent

if __name__ == "__main__":
    names = sys.argv[1:] or sorted(path.stem for path in HERE.glob("*.py") if path.stem not in ("common", "run"))
    for name in names:
        print(f"\n== {name} ==", flush=True)
        subprocess.run([sys.executable, HERE / f"{name}.py"], check=True)
