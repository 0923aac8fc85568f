"""What replacing a rank, checkpoints and resuming rely on in torch and Lightning."""

import inspect
import pickle

import pytest
import torch
import torch.distributed as dist

from nbddp._compat import lightning_resuming, torch_group_store, torch_replicas, torch_resharding


class Copy:
    def __init__(self, wrapper):
        self.reduction = torch_replicas.reduce_wrapper(wrapper)

    def __reduce__(self):
        return self.reduction


def test_a_wrapper_is_its_attributes_and_a_reducer_that_needs_no_collective():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), find_unused_parameters=True)
        copied = Copy(wrapper)
        del copied.reduction[2]["process_group"]
        copy, issued = pickle.loads(pickle.dumps(copied)), dist.group.WORLD._get_sequence_number_for_group()
        copy.process_group = dist.group.WORLD
        torch_replicas.finish_wrapper(copy, torch.device("cpu"))
        assert dist.group.WORLD._get_sequence_number_for_group() == issued
        copy(torch.ones(2)).backward()
        assert copy.find_unused_parameters and copy.module.weight.grad.tolist() == [[1, 1]]
    finally:
        dist.destroy_process_group()


def test_the_default_groups_store_leads_to_the_one_that_it_was_formed_on():
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    try:
        keys = store.num_keys()
        assert torch_group_store.default_store().compare_set("go", "", "1") == b"1"
        assert torch_group_store.default_store().compare_set("go", "", "0") == b"1" and store.num_keys() == keys + 1
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["fully_shard"])
def test_a_mesh_takes_other_groups_and_tensor_parallelism_is_remembered(kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, parallel

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1, 1), mesh_dim_names=("data", "tensor"))
        row = mesh["data"]
        assert torch_resharding.root_mesh(row) is mesh is torch_resharding.root_mesh(mesh)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
        parallel.parallelize_module(model, mesh["tensor"], {"0": parallel.RowwiseParallel()})
        assert [torch_resharding.is_tensor_parallel(each) for each in model] == [True, False]
        layouts = torch_resharding.layouts_before_fsdp([fully_shard(model, mesh=row)])
        assert [layouts[id(each)] for each in model.parameters()] == [(mesh["tensor"], (Shard(1),)), None]

        torch_resharding.set_groups(row, [other := dist.new_group([0])])
        torch_resharding.follow_meshes([model])
        assert row.get_group() is other is model._get_fsdp_state()._fsdp_param_group._all_gather_process_group
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_lightning_has_a_loaders_state_at_hand_when_it_resumes_with_a_new_epoch(tmp_path):
    lightning = pytest.importorskip("lightning")
    loaded = []

    class Loader(torch.utils.data.DataLoader):
        def state_dict(self):
            return {"at": 7}

        def load_state_dict(self, state):
            pass

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            pass

    def fit(epochs, **options):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        (trainer := lightning.Trainer(max_epochs=epochs, **quiet)).fit(Model(), loader := Loader(range(2)), **options)
        return trainer, loader

    fit(1)[0].save_checkpoint(path := tmp_path / "end.ckpt")
    loop, feature = lightning.pytorch.loops.fit_loop._FitLoop, lightning_resuming.RESUMING["lightning.pytorch"]
    stock = inspect.unwrap(loop._load_combined_loader_states)
    with pytest.MonkeyPatch.context() as patch:
        ours = lightning_resuming._wrap(feature, lambda *each: loaded.append(each), stock)
        patch.setattr(loop, "_load_combined_loader_states", ours)
        _, loader = fit(2, ckpt_path=path)
    assert loaded == [(loader, {"at": 7})]
