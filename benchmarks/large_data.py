"""What large data costs: memory, the second cell's time, and how time grows with size and with names."""

import time

import psutil
from common import check, kernel, seconds, show

GIB = 2**30
DATA = """
class Data(torch.utils.data.Dataset):
    def __init__(self, nbytes):
        self.array, self.tensor = np.random.rand(nbytes // 16), torch.rand(nbytes // 8)
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return float(self.array.sum() + self.tensor.sum().item())
"""
READ_EVERYWHERE = """%%ddp -n 4 --devices cpu
loader = torch.utils.data.DataLoader(data, num_workers=2, persistent_workers=True, multiprocessing_context="{}")
data[0], list(loader);
"""


def memory_of(notebook):
    """Of the kernel and all under it, with shared pages counted once."""
    kernel_process = psutil.Process(notebook.pid)
    return sum(process.memory_full_info().pss for process in [kernel_process, *kernel_process.children(True)])


def memory(method):
    def measure(nbytes):
        with kernel() as notebook:
            notebook.run(f"{DATA}\ndata = Data({nbytes})")
            notebook.run(READ_EVERYWHERE.format(method))
            return memory_of(notebook)

    added = (measure(GIB) - measure(2**10)) / GIB
    print(f"1 GiB, 4 ranks of 2 {method} workers: {added:.3f} GiB more, of which 1 is the kernel's own copy")
    check(f"GiB beyond the kernel's copy ({method})", added - 1, 1.25)


def timed_cells(notebook, define, cell):
    """The first cell that reads a new value, the next, and one after the kernel has run code."""
    notebook.run(define)
    times = [seconds(notebook.run, cell), seconds(notebook.run, cell)]
    notebook.run("pass")
    times.append(seconds(notebook.run, cell))
    notebook.run("%ddp restart\n%reset_selective -f ^(data|v\\d+)$")
    return times


def main():
    for method in ("fork", "spawn"):
        memory(method)
    with kernel() as notebook:
        notebook.run(f"{DATA}\n%ddp start -n 4 --devices cpu")
        runs = {size: [] for size in (GIB // 10, GIB, 300, 3000)}
        for _ in range(5):
            for size in (GIB // 10, GIB):
                runs[size].append(timed_cells(notebook, f"data = Data({size})", "%%ddp\nlen(data);"))
            for count in (300, 3000):
                define = f"globals().update({{f'v{{n}}': [n, {time.time()}] for n in range({count})}})"
                cell = f"%%ddp\n[{', '.join(f'v{n}' for n in range(count))}];"
                runs[count].append(timed_cells(notebook, define, cell))
    first, second, compared = zip(*runs[GIB], strict=True)
    large = show("first cell with 1 GiB", first)
    check("second / first", show("second cell", second) / large, 0.2)
    check("the same, after kernel code", show("second cell, after kernel code", compared) / large, 0.2)
    check("10 times the data", large / show("first cell with 0.1 GiB", [run[0] for run in runs[GIB // 10]]), 10)
    many, few = (show(f"first cell with {count} names", [run[0] for run in runs[count]]) for count in (3000, 300))
    check("10 times the names", many / few, 10)


if __name__ == "__main__":
    main()
