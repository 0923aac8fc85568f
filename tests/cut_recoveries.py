"""Cut a recovery off at one of its steps, and check that the ranks train on. Alike on the CPU and on GPUs."""

from harness import eventually

# The function that is replaced in one rank, which of its calls is cut off, and whether that call is made first.
STEPS = {
    "not begun": ("recovery.recover._drop_gradients", 1, False),
    "describing the groups": ("compat.torch_distributed.group_options", 2, False),
    "before the groups are destroyed": ("collectives.process_groups.ProcessGroups.destroy", 1, False),
    "while they are destroyed": ("c10d._unregister_all_process_groups", 1, False),
    "after they are destroyed": ("collectives.process_groups.ProcessGroups.destroy", 1, True),
    "connected to the store": ("compat.torch_store.connect", 1, True),
    "before gloo connects": ("c10d.ProcessGroupGloo.__init__", 1, False),
    "after gloo connects": ("c10d.ProcessGroupGloo.__init__", 1, True),
    "inside init_process_group": ("c10d._new_process_group_helper", 1, True),
    "comparing the groups": ("dist.all_gather_object", 1, False),
    "inside a subgroup": ("c10d.ProcessGroupGloo.__init__", 2, False),
    "inside a subgroup of some ranks": ("c10d.ProcessGroupGloo.__init__", 3, False),
    "between subgroups": ("collectives.group_creation.GroupCreation.new_group", 2, True),
    "references replaced": ("recovery.rebuild_groups.GroupRebuild.replace_references", 1, True),
    "reducers dropped": ("compat.torch_training.drop_reducer", 1, True),
    "old groups dropped": ("recovery.rebuild_groups.GroupRebuild.drop_old", 1, True),
    "comparing the replicas": ("dist.all_gather_object", 3, True),
    "copying weights": ("dist.broadcast", 2, True),
    "copying optimizer state": ("dist.broadcast_object_list", 3, True),
    "writing the copy": ("recovery.training_state._set_state", 2, True),
    "building a reducer": ("torch.nn.parallel.DistributedDataParallel._ddp_init_helper", 1, True),
    "the others have finished": ("recovery.recover.Recovery._build_reducers", 1, True),
}

HELPERS = """
import pathlib, time, torch.distributed as dist

def cut(target, number, is_made, how):
    from nbddp import _compat as compat
    from nbddp._rank import collectives, recovery
    path, _, name = target.rpartition(".")
    owner = eval(path, dict(locals(), c10d=dist.distributed_c10d, dist=dist, torch=torch))
    stock, calls = getattr(owner, name), []
    def replacement(*args, **kwargs):
        calls.append(None)
        if len(calls) < number: return stock(*args, **kwargs)
        setattr(owner, name, stock)
        if is_made: stock(*args, **kwargs)
        if how == "wait": time.sleep(2.2)  # A press in a recovery's first 2 s does not count.
        pathlib.Path("cut").touch()
        if how == "wait": time.sleep(600)
        raise KeyboardInterrupt if how == "interrupt" else RuntimeError("planted")
    setattr(owner, name, replacement)

def backward():
    optimizer.zero_grad()
    model(torch.rand(8, 4, device=nbddp.device())).square().mean().backward()

def update(): optimizer.step(); scheduler.step()

def state():
    leaves = torch.utils._pytree.tree_leaves([model.state_dict(), optimizer.state_dict()])
    return [leaf.tolist() if torch.is_tensor(leaf) else leaf for leaf in leaves], scheduler.last_epoch

def look(group):
    dist.all_reduce(total := torch.tensor(nbddp.rank(), device=nbddp.device()), group=group)
    return group.group_name, int(total)
"""
SET_UP = """
%%ddp -n 3
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
everyone, pair = dist.new_group(), dist.new_group([0, 2])
mesh = dist.init_device_mesh(nbddp.device().type, (3, 1), mesh_dim_names=("dp", "tp"))
model = nbddp.wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), process_group=everyone)
model.register_comm_hook(everyone, allreduce_hook)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99)
"""
GROUPS = "[look(g) for g in (dist.group.WORLD, everyone, pair, *mesh.get_all_groups()) if g != -100]"


def set_up(notebook):
    """Returns what the groups are like."""
    notebook.run(HELPERS)
    notebook.run(SET_UP)
    return notebook.by_rank(GROUPS)


def fail_and_cut(notebook, step, how, rank):
    """Only rank 1 takes its step before the fault, so that the recovery has to copy from it."""
    cell = notebook.start(f"""
        %%ddp
        backward()
        if nbddp.rank() == 1: update(); sound = state()
        dist.barrier()
        if nbddp.rank() == {rank}: cut(*{STEPS[step]}, {how!r})
        raise ValueError("the fault")
    """)
    assert eventually((notebook.folder / "cut").exists), (step, cell.finish().traceback)
    (notebook.folder / "cut").unlink()
    if how == "wait":
        notebook.interrupt()
    result = cell.finish()
    assert "Nothing could stop" not in result.traceback, (step, result.traceback)
    return result


def assert_trains_on(notebook, groups, step):
    result = notebook.run("%%ddp\nrecovered = state()\nfor _ in range(2): backward(); update()")
    assert any("copied from rank 1 to ranks 0 and 2" in note for note in result.notes), (step, result.stderr)
    seen = notebook.by_rank(f"(recovered, state(), globals().get('sound'), {GROUPS})")
    assert [each[:2] for each in seen] == [(seen[1][2], seen[1][1])] * 3, step
    assert [each[3] for each in seen] == groups, step


def cut_at_each_step(notebook, first, stride=1):
    """An error and an interrupt in turns. The CPU and the GPUs begin differently, so each step gets both."""
    groups = set_up(notebook)
    for number, step in list(enumerate(STEPS, first))[::stride]:
        fail_and_cut(
            notebook, step, ("error", "interrupt")[number % 2], rank=0 if step == "writing the copy" else number % 3
        )
        assert_trains_on(notebook, groups, step)
