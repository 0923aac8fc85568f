"""Each private name of torch's that nbddp uses still means what nbddp takes it to mean."""

import importlib
import inspect
import pickle
import time
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist

import nbddp
from nbddp._compat import torch_compile, torch_distributed, torch_loader, torch_tensors, torch_training

FRAMES = (
    torch_training.SAVING_FRAMES
    | torch_training.STEPPING_FRAMES
    | torch_training.RECEIVING_BATCH_FRAMES
    | torch_distributed.NEW_GROUP_FRAMES
)


@pytest.mark.parametrize(("module", "function"), sorted(FRAMES))
def test_the_frames_that_we_look_for_exist(module, function):
    assert f"def {function}(" in inspect.getsource(importlib.import_module(module))


def test_storages():
    tensor = torch.arange(4.0)
    typed = tensor.__reduce_ex__(5)[1][0]
    untyped, dtype = torch_tensors.typed_storage_parts(typed)
    assert untyped is tensor.untyped_storage() and type(torch_tensors.typed_storage(untyped, dtype)) is type(typed)
    assert torch_tensors.has_storage(tensor) and not torch_tensors.has_storage(tensor.to_sparse())
    tensor.share_memory_()
    assert not torch_tensors.passed_between_processes(untyped)
    torch_tensors.open_shared_storage(torch_tensors.shared_storage_handle(untyped)).fill_(0)
    assert tensor.sum() == 0
    pickle.loads(ForkingPickler.dumps(tensor))
    assert torch_tensors.passed_between_processes(untyped)


def test_compiled_things():
    def double(x):
        return 2 * x

    module = torch.nn.Identity()
    assert (
        torch_compile.uncompiled(torch.compile(module, backend="eager")) is module is torch_compile.uncompiled(module)
    )
    decorator, inner = torch_compile.compiled_function_parts(torch.compile(double, backend="eager"))
    assert inner is double and decorator(double)(torch.ones(1)) == 2
    assert torch_compile.compiled_function_parts(double) is None


def test_autograd():
    weight = torch.ones(1, requires_grad=True)
    nodes = torch_training.autograd_nodes()
    with torch.no_grad():
        weight.mul_(2)
    assert torch_training.autograd_nodes() == nodes and torch_training.versions([weight, weight]) == 2
    assert weight * 2 and torch_training.autograd_nodes() > nodes


def test_scalers():
    weight = torch.ones(1, requires_grad=True)
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight], 1)
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    torch_training.reset_scaler(scaler)
    scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update()
    assert torch_training.scaler_streak(scaler.state_dict()) == 1
    assert [each.item() for each in torch_training.scaler_tensors(scaler)] == [scaler.get_scale(), 1]


def test_loaders():
    assert not torch_loader.WATCHING.probe() and not torch_loader.STOPPING.probe()
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    hooks = {"deliver": kind._process_data, "draw": kind._next_index, "worker": torch_loader.worker_loop()}
    told = ["worker_idx"] if torch.__version__ >= "2.7.0.dev0" else []
    assert list(inspect.signature(hooks["deliver"]).parameters) == ["self", "data", *told]
    loader = torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True)
    assert torch_loader.install_child_handler().__module__ == "torch.utils.data._utils.signal_handling"
    # An earlier test may have had loaders watched in this process.
    worker_loop = getattr(hooks["worker"], "_stock", hooks["worker"])
    assert set(torch_loader.WORKER_ARGUMENTS) < inspect.signature(worker_loop).parameters.keys()
    batches = iter(loader)
    (process,) = torch_loader.loader_workers(batches)
    assert process.is_alive() and torch_loader.running_workers(batches) == {0} and hooks["draw"](batches) == [2]
    assert torch_loader.persistent_iterator(loader) is batches
    assert torch_loader.is_stock_iterator(batches) and not torch_loader.is_stock_iterator(loader)
    torch_loader.drop_persistent_workers(loader)
    assert not process.is_alive() and len(list(loader)) == 9


def test_the_worker_of_a_batch_can_be_told_while_it_is_delivered(monkeypatch):
    owner, name = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "_process_data"
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda it, *args: (stock(it, *args), torch_loader.delivering_worker(it))[1])
    assert list(torch.utils.data.DataLoader(range(5), num_workers=2)) == [0, 1, 0, 1, 0]


def in_two_ranks():
    """Uses ranks only as two processes with a process group."""
    world, other = dist.group.WORLD, dist.new_group()
    assert (
        list(torch_distributed.process_groups().values()) == [world, other] and torch_distributed.groups_created() == 2
    )

    (gloo,) = torch_distributed.backends(world).values()
    before, started = torch_distributed.sequence_number(gloo), time.time_ns()
    if dist.get_rank() == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        pending = [
            (each.group, each.name, each.created >= started) for each in torch_distributed.unfinished_operations()
        ]
        assert pending == [(world.group_name, "all_reduce", True)] * torch_distributed.records_gloo()
        assert torch_distributed.records_gloo() == (torch.__version__ >= "2.8.0.dev0")
    dist.barrier(other)
    work.wait() if dist.get_rank() == 0 else dist.all_reduce(torch.ones(1))
    assert torch_distributed.sequence_number(gloo) == before + 1
    assert (1 in torch_distributed.collective_sizes(started)) == torch_distributed.records_gloo()
    assert not torch_distributed.collective_sizes(time.time_ns())

    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    assert (len(torch_training.ddp_parameters(ddp)), len(torch_training.ddp_buffer_names(ddp))) == (2, 3)
    old = ddp.reducer
    torch_training.drop_reducer(ddp, {}), torch_training.drop_reducer(ddp, {}), torch_training.build_reducer(ddp)
    (ddp(torch.rand(4, 2)).sum() * dist.get_rank()).backward()
    assert ddp.reducer is not old and ddp.module.bias.grad.tolist() == [2, 2]
    assert "ALLREDUCE" in ddp._get_ddp_logging_data()["comm_hook"]

    assert not torch_training.is_joined(ddp)
    with ddp.join():
        assert torch_training.is_joined(ddp)

    torch_distributed.set_timeout(timedelta(seconds=77))
    assert world._get_backend(torch.device("cpu")).options._timeout.seconds == 77
    # Only NCCL's groups are aborted, and torch 2.6 cannot do it if it was built without NCCL.
    if dist.is_nccl_available() or torch.__version__ >= "2.7.0.dev0":
        torch_distributed.forget_groups()
        assert not dist.is_initialized()
    return "done"


def test_process_groups_and_reducers():
    assert nbddp.launch(in_two_ranks) == ["done"] * 2


@pytest.mark.gpu(2)
def test_nccls_flight_record_and_backends(notebook):
    notebook.run("""
        %%ddp
        import time, torch.distributed as dist
        from nbddp._compat import torch_distributed as c10d, torch_tensors
        from torch.distributed.tensor import Shard, distribute_tensor
        t, side = torch.ones(3, device="cuda"), dist.new_group(backend="gloo", group_desc="side")
        def look(): return [(op.name, op.started, op.size, op.transfers) for op in c10d.unfinished_operations()]
        if nbddp.rank(): dist.barrier(side)
        dist.all_reduce(t); dist.broadcast(t, 0)
        if nbddp.rank() == 0:
            while not c10d.is_in_nccl_collective(): time.sleep(0.01)
            seen = look()
            dist.barrier(side)
        sharded = distribute_tensor(torch.ones(4), dist.init_device_mesh("cuda", (2,)), [Shard(0)])
    """)
    notebook.run("%ddp pull seen")
    assert notebook.value("seen") == [("all_reduce", True, "3 Float", ()), ("broadcast", False, "3 Float", ())]
    facts = "look(), sorted(c10d.backends(dist.group.WORLD)), c10d.group_options(side)['group_desc']"
    assert (
        notebook.by_rank(f"({facts}, len(torch_tensors.local_part(sharded)))")
        == [([], ["gloo", "nccl"], "side", 2)] * 2
    )


def test_the_template_imports_all_that_a_first_step_does():
    def first_step():
        before = set(__import__("sys").modules)
        model = nbddp.wrap(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters(), 1).step()
        return {name for name in __import__("sys").modules.keys() - before if name.startswith("torch")}

    assert nbddp.launch(first_step, nprocs=1) == [set()]
