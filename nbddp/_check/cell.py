"""What the ranks run. It is sent as source, so that nbddp treats it as it does a user's cell."""

import copy
import itertools
import time
from typing import Any

import torch
import torch.distributed as dist

import nbddp

TRAINING = "The ranks are training."


def require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def use_device() -> str:
    matrix = torch.arange(64.0).reshape(8, 8)
    there = matrix.to(nbddp.device())
    require(torch.equal((there @ there).cpu(), matrix @ matrix), "A matrix product came out wrong.")
    return torch.cuda.get_device_name() if there.is_cuda else "CPU"


def time_all_reduce(nbytes: int) -> float:
    """The seconds that the fastest of a few took."""
    ranks = nbddp.world_size()
    # Small whole numbers, whose sums are exact in any order.
    pattern = (torch.arange(nbytes // 4, dtype=torch.int32) % 251).float().to(nbddp.device())
    seconds = []
    for repeat in range(4):
        values = pattern * (nbddp.rank() + 1) + repeat
        # item() waits for the device, so the ranks start together and the clock stops when the work is done.
        dist.all_reduce(ready := torch.ones(1, device=nbddp.device()))
        arrived = ready.item()
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.perf_counter() - started)
        expected = pattern * (ranks * (ranks + 1) // 2) + repeat * ranks
        require(arrived == ranks and torch.equal(values, expected), "all_reduce gave wrong values.")
    return min(seconds)


def use_workers() -> bool:
    """Whether the batches were pinned."""
    pin = nbddp.device().type == "cuda"
    samples: Any = list(range(8 * nbddp.world_size()))

    def collate(batch: list[int]) -> torch.Tensor:
        in_worker = torch.utils.data.get_worker_info() is not None
        return torch.tensor([[sample**2, in_worker] for sample in batch])

    options: dict[str, Any] = {"num_workers": 2, "collate_fn": collate, "pin_memory": pin}
    sampler: Any = torch.utils.data.DistributedSampler(samples)
    for loader in (
        nbddp.DataLoader(samples, 2, **options),
        torch.utils.data.DataLoader(samples, 2, sampler=sampler, **options),
    ):
        batches = list(loader)
        require(not pin or all(batch.is_pinned() for batch in batches), "A batch was not in pinned memory.")
        rows = torch.cat([batch.to(nbddp.device(), non_blocking=True) for batch in batches]).cpu()
        require(rows[:, 1].all(), "A batch was not made in a worker.")
        squares = sorted(square for share in from_all_ranks(rows[:, 0].tolist()) for square in share)
        require(squares == [sample**2 for sample in samples], "The ranks did not get each sample once.")
    return pin


def load_images() -> int:
    """The bytes of an ordinary batch. It passes through /dev/shm, and is more than a container has by default."""
    if nbddp.rank():
        return 0
    images: Any = [torch.ones(3, 224, 224)] * 128
    (batch,) = torch.utils.data.DataLoader(images, len(images), num_workers=1)
    require(batch.min() == batch.max() == 1, "A batch of images came with wrong values.")
    return int(batch.nbytes)


def from_all_ranks(value: object) -> list[Any]:
    values: list[Any] = [None] * nbddp.world_size()
    dist.all_gather_object(values, value)
    return values


def new_model() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def whole_batch(step: int) -> torch.Tensor:
    """Rows of 16 inputs and a target, for all ranks together."""
    return torch.randn(8 * nbddp.world_size(), 17, generator=torch.Generator().manual_seed(step))


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:])


def weights_of(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


class Training:
    """A DDP model, and a reference that takes the same steps on whole batches, alone and on the CPU."""

    def __init__(self) -> None:
        self.module, self.optimizer = new_model()
        self.model = nbddp.wrap(self.module)
        self.reference, self.reference_optimizer = new_model()

    def train(self, steps: int | None, fail_at: int | None = None) -> None:
        """Without `steps`, go on until interrupted."""
        for step in nbddp.progress(itertools.islice(itertools.count(), steps)):
            self.optimizer.zero_grad()
            share = whole_batch(step).chunk(nbddp.world_size())[nbddp.rank()]
            loss = loss_of(self.model, share.to(nbddp.device()))
            if step == fail_at and nbddp.rank() == nbddp.world_size() - 1:
                raise ZeroDivisionError("Raised on purpose.")
            loss.backward()
            self.optimizer.step()
            if steps is None and step == 10 and nbddp.rank() == 0:
                loss.item()
                print(TRAINING)

    def compare(self, steps: int) -> None:
        """Have the reference take the `steps` that the model has taken."""
        before = weights_of(self.reference)
        for step in range(steps):
            self.reference_optimizer.zero_grad()
            loss_of(self.reference, whole_batch(step)).backward()
            self.reference_optimizer.step()
        weights, expected = self.common_weights(), weights_of(self.reference)
        # Loose enough for TF32. A step that is lost or not averaged is off by far more.
        is_close = (weights - expected).norm() < 0.01 * (expected - before).norm()
        require(is_close, "The weights differ from those of a single process.")

    def train_on(self, steps: int) -> None:
        """After a fault."""
        require(not torch.equal(self.common_weights(), weights_of(new_model()[0])), "The training so far was lost.")
        self.reference.load_state_dict(self.module.state_dict())
        self.reference_optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        self.train(steps)
        self.compare(steps)

    def common_weights(self) -> torch.Tensor:
        weights = weights_of(self.module)
        replicas = from_all_ranks(weights)
        require(all(each.isfinite().all() for each in replicas), "The weights are not finite.")
        require(all(torch.equal(each, weights) for each in replicas), "The ranks' weights differ.")
        return weights
