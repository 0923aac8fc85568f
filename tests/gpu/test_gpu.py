"""What only a GPU can show. Ranks have a GPU each, under NCCL, or share one, under gloo."""

import pytest

LAYOUTS = [
    pytest.param("0", "nccl", marks=pytest.mark.gpu(1)),
    pytest.param("0,0", "gloo", marks=pytest.mark.gpu(1)),
    pytest.param("0,1", "nccl", marks=pytest.mark.gpu(2)),
]
TRAINING = """
def step():
    optimizer.zero_grad()
    model(torch.rand(8, 4, device="cuda")).square().sum().backward()
    optimizer.step()
def weights(): return [weight.tolist() for weight in model.parameters()]
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
step()
"""


@pytest.mark.parametrize(("devices", "backend"), LAYOUTS)
def test_training_after_the_kernel_has_used_cuda(notebook, devices, backend):
    notebook.run(TRAINING)
    notebook.run(f"%%ddp --devices {devices} -o model\nmodel = nbddp.wrap(model)\nfor _ in range(3): step()")
    assert set(notebook.by_rank("str(torch.distributed.get_backend())")) == {backend}
    assert all(each == notebook.value("weights()") for each in notebook.by_rank("weights()"))
    assert notebook.value("(model.weight.device.type, str(nbddp.device()))") == ("cpu", "cuda")
    assert set(notebook.by_rank("nbddp.reduce(torch.ones(1)).item()")) == {len(devices.split(","))}


@pytest.mark.parametrize(("devices", "backend"), LAYOUTS)
def test_cuda_means_the_ranks_own_gpu_in_every_thread(notebook, devices, backend):
    notebook.run("""
        from concurrent.futures import ThreadPoolExecutor
        sent, device = torch.ones(1, device="cuda:0"), torch.device("cuda:0")
        def here(): return torch.ones(1, device="cuda").device.index
    """)
    notebook.run(f"%ddp start --devices {devices}")
    seen = notebook.by_rank("{here(), ThreadPoolExecutor().submit(here).result(), sent.device.index, device.index}")
    assert seen == [{int(gpu)} for gpu in devices.split(",")]


@pytest.mark.parametrize(("devices", "backend"), LAYOUTS[1:])
@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("for n in range(9):\n    assert (n, nbddp.rank()) != (3, 1)\n    step()", "RankError"),
        ("for _ in range(3 + nbddp.rank()): step()", "RankTimeout"),
    ],
    ids=["exception", "deadlock"],
)
def test_recovery(notebook, devices, backend, cell, error):
    notebook.run(TRAINING)
    notebook.run(f"%%ddp --devices {devices}\nmodel = nbddp.wrap(model)")
    assert "The ranks keep their variables." in notebook.fail(f"%%ddp\n{cell}", error).traceback
    notebook.run("%%ddp\nstep()")
    one, other = notebook.by_rank("weights()")
    assert one == other


@pytest.mark.gpu(1)
def test_nccl_forms_again_and_running_out_of_memory_does_not_keep_the_gpu_full(notebook):
    notebook.run("def fill():\n    held = []\n    while True: held.append(torch.empty(2**30, device='cuda'))")
    assert "OutOfMemoryError" in notebook.fail("%%ddp\nfill()").traceback
    assert notebook.by_rank("(torch.cuda.memory_reserved() < 2**30, nbddp.reduce(1))") == [(True, 1)]


@pytest.mark.gpu(1)
def test_a_fatal_cuda_error_fails_its_own_cell_and_says_what_is_lost(notebook):
    cell = "%%ddp\nkept = 1\nlost = torch.ones(1, device='cuda')[torch.tensor([9], device='cuda')]"
    assert "on the GPU are lost" in notebook.fail(cell).traceback
    notebook.run("%ddp pull kept\n%ddp restart")
    assert notebook.by_rank("kept") == [1]


@pytest.mark.gpu(1)
def test_too_many_ranks_and_a_dataset_on_the_gpu_get_clear_errors(notebook):
    assert "2 ranks need 2 GPUs" in notebook.usage_error("%ddp start -n 2")
    notebook.run("data = torch.utils.data.TensorDataset(torch.ones(4, device='cuda'))")
    result = notebook.fail(
        "%%ddp\nlist(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context='fork'))", "SendError"
    )
    assert "`data.tensors[0]` is on the GPU" in result.traceback
