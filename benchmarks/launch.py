"""From the call to the end of the first DDP step on 2 ranks: a warm `launch` against torchrun, interleaved."""

import time

from common import check, kernel, show, torchrun

ROUNDS, LAUNCHES_PER_ROUND = 5, 4
FIRST_STEP = """
import time, torch
def first_step():
    device = torch.device("cuda", torch.distributed.get_rank()) if torch.cuda.device_count() > 1 else "cpu"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(8, 32, device=device)).sum().backward()
    optimizer.step()
    model.module.bias.sum().item()
    return time.time()
"""
AS_SCRIPT = """
torch.distributed.init_process_group("nccl" if torch.cuda.device_count() > 1 else "gloo")
print(f"{first_step()}\\n", end="")
torch.distributed.destroy_process_group()
"""
LAUNCH = "max(nbddp.launch(first_step, nprocs=2, devices=None if torch.cuda.device_count() > 1 else 'cpu'))"


def main():
    ours, theirs = [], []
    with kernel() as notebook:
        script = notebook.folder / "job.py"
        script.write_text(FIRST_STEP + AS_SCRIPT)
        notebook.run(FIRST_STEP + LAUNCH)
        for _ in range(ROUNDS):
            start = time.time()
            theirs.append(max(map(float, torchrun(script).split())) - start)
            ours += [notebook.value(f"-time.time() + {LAUNCH}") for _ in range(LAUNCHES_PER_ROUND)]
    check("launch / torchrun", show("warm launch", ours) / show("torchrun", theirs), 1 / 20)


if __name__ == "__main__":
    main()
