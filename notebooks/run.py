"""Run notebooks in a real kernel, and print their text or store their outputs."""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

CELL_SECONDS = 900


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--save", action="store_true", help="write the outputs into the notebooks")
    options = parser.parse_args()
    for path in options.paths:
        notebook = nbformat.read(path, as_version=4)
        client = NotebookClient(
            notebook, timeout=CELL_SECONDS, record_timing=False, store_widget_state=False, coalesce_streams=True
        )
        client.execute(cwd=str(path.parent))
        for cell in notebook.cells:
            # A status line that came and went leaves an output with nothing in it.
            if "outputs" in cell:
                cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
            for output in cell.get("outputs", []):
                text = output.get("text") or output.get("data", {}).get("text/plain") or output.get("evalue", "")
                print(text.rstrip("\n"))
        if options.save:
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
