import os

import pytest
import torch

from nbddp._controller.launch.placement import default_environment, own_environment, place
from nbddp._controller.launch.start import choose_where


def summary(nprocs=None, devices=None, backend=None, gpus=0, visible=None, **more):
    chosen = place(nprocs, devices, backend, gpu_count=gpus, visible=visible, **more)
    return [chosen.device(rank) for rank in range(chosen.size)], chosen.backend, chosen.visible


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, (["cpu"] * 2, "gloo", "")),
        ({"nprocs": 3}, (["cpu"] * 3, "gloo", "")),
        ({"gpus": 1}, (["cuda:0"], "nccl", "0")),
        ({"gpus": 3}, (["cuda:0", "cuda:1", "cuda:2"], "nccl", "0,1,2")),
        ({"gpus": 4, "nprocs": 2}, (["cuda:0", "cuda:1"], "nccl", "0,1")),
        ({"gpus": 4, "devices": "cpu"}, (["cpu"] * 2, "gloo", "")),
        ({"gpus": 4, "devices": "3, 1"}, (["cuda:0", "cuda:1"], "nccl", "3,1")),
        ({"gpus": 4, "devices": [torch.device("cuda:2"), 0]}, (["cuda:0", "cuda:1"], "nccl", "2,0")),
        ({"gpus": 3, "devices": "2,0", "visible": "4,GPU-ab,7"}, (["cuda:0", "cuda:1"], "nccl", "7,4")),
        ({"gpus": 1, "devices": "0,0"}, (["cuda:0"] * 2, "gloo", "0")),
        ({"gpus": 2, "devices": "1,0,1"}, (["cuda:0", "cuda:1", "cuda:0"], "gloo", "1,0")),
        ({"gpus": 2, "backend": "gloo"}, (["cuda:0", "cuda:1"], "gloo", "0,1")),
        ({"gpus": 1, "has_nccl": False}, (["cuda:0"], "gloo", "0")),
        ({"gpus": 2, "visible": ""}, (["cpu"] * 2, "gloo", "")),
    ],
)
def test_devices_and_backend(asked, expected):
    assert summary(**asked) == expected


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"gpus": 2, "nprocs": 3}, "3 ranks need 3 GPUs, but this kernel sees 2 GPUs"),
        ({"gpus": 2, "devices": "2", "visible": "4,5"}, r"no GPU 2.*CUDA_VISIBLE_DEVICES=4,5"),
        ({"devices": "0"}, "sees 0 GPUs"),
        ({"gpus": 2, "nprocs": 1, "devices": "0,1"}, "2 were given"),
        ({"gpus": 1, "devices": "0,0", "backend": "nccl"}, "separate GPU for each rank"),
        ({"backend": "nccl"}, "separate GPU for each rank"),
        ({"backend": "mpi"}, "nccl or gloo"),
        *(({"nprocs": n}, "from 1 to 256") for n in (0, -1, 5000, 2.0, True, "2")),
        *(({"gpus": 2, "devices": d}, "`cpu` or GPU numbers") for d in ("", "0,", "-1", "gpu", [], "cpu,0")),
    ],
)
def test_what_cannot_be_is_refused(asked, message):
    with pytest.raises(ValueError, match=message):
        summary(**asked)


def test_each_rank_sees_the_groups_gpus_and_a_fair_share_of_the_cores():
    chosen = place(None, "3,1", None, gpu_count=4, visible=None)
    own = own_environment(chosen, 1, "run")
    assert (own["CUDA_VISIBLE_DEVICES"], own["LOCAL_RANK"]) == ("3,1", "1")
    assert default_environment(chosen, 16, {})["OMP_NUM_THREADS"] == "8"
    assert default_environment(chosen, 1, {})["OMP_NUM_THREADS"] == "1"
    assert (
        not {"OMP_NUM_THREADS", "ACCELERATE_USE_CPU"} & default_environment(chosen, 16, {"OMP_NUM_THREADS": "3"}).keys()
    )


@pytest.mark.parametrize(
    ("is_rocm", "environment", "expected"),
    [
        (True, {"HIP_VISIBLE_DEVICES": "4,5"}, "5"),
        (True, {"HIP_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "6"}, "5"),
        (True, {"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "6,7"}, "7"),
        (True, {"ROCR_VISIBLE_DEVICES": "4,5"}, "1"),
        (True, {"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "0,2"}, "2"),
        (False, {"HIP_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "6,7"}, "7"),
    ],
)
def test_on_rocm_gpus_are_counted_and_chosen_by_the_variable_that_it_prefers(
    is_rocm, environment, expected, monkeypatch
):
    monkeypatch.setattr(torch.version, "hip", "7.0" if is_rocm else None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "environ", environment | {"NBDDP_START": "spawn"})
    in_rank = environment | own_environment(choose_where(None, "1", None), 0, "run")
    assert in_rank["HIP_VISIBLE_DEVICES"] == in_rank["CUDA_VISIBLE_DEVICES"] == expected
    assert in_rank.get("ROCR_VISIBLE_DEVICES") == environment.get("ROCR_VISIBLE_DEVICES")
