"""How soon a change reaches a background run on 2 ranks, in seconds and in steps."""

import itertools
import random
import statistics
import time

from common import check, devices, kernel, show

CHANGES = 100
SETUP = """
data = torch.randn(6400, 256)
def layers(): return torch.nn.Sequential(torch.nn.Linear(256, 640), torch.nn.ReLU(), torch.nn.Linear(640, 640))
value = 0
"""
# For each step: when it began, and the value that it had.
TRAIN = """
model = nbddp.wrap(layers())
optimizer, begun = torch.optim.AdamW(model.parameters()), []
while True:
    for x in nbddp.DataLoader(data, 64, shuffle=True):
        begun.append((time.time(), value))
        loss = model(x.to(nbddp.device())).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        nbddp.log(loss=loss)
"""
WAYS = {"%ddp push": "value = {}\n%ddp push value", "%%ddp --now": "%%ddp --now\nvalue = {}"}


def main():
    moments, asked = random.Random(0), {name: {} for name in WAYS}
    with kernel() as notebook:
        notebook.run(SETUP)
        notebook.run(f"%%ddp -n 2 --devices {devices()} --background -o begun\n{TRAIN}")
        notebook.run("%ddp pull begun")
        for value in range(1, 2 * CHANGES + 1):
            time.sleep(0.05 + moments.random() / 10)
            name = list(WAYS)[value % 2]
            asked[name][value] = time.time()
            notebook.run(WAYS[name].format(value))
        notebook.run("%ddp interrupt")
        begun = notebook.value("begun")
    step = statistics.median(after[0] - before[0] for before, after in itertools.pairwise(begun))
    print(f"A step takes {1000 * step:.1f} ms. Times run from sending the cell to the first step with the new value.")
    for name, times in asked.items():
        seconds = [next(when for when, has in begun if has == value) - at for value, at in times.items()]
        steps = [sum(when > at and has < value for when, has in begun) for value, at in times.items()]
        show(f"{name}, until it lands", seconds)
        show(f"{name}, steps begun meanwhile", steps, " ")
        check("  the longest, in seconds", max(seconds), 0.2)
        check("  the most steps", max(steps), 2)


if __name__ == "__main__":
    main()
