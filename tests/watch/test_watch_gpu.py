"""What the dashboard and the doctor do with GPUs."""

import pytest


@pytest.mark.gpu(1)
def test_logging_a_tensor_never_waits_for_the_gpu(notebook):
    result = notebook.run("""
        %%ddp -n 1
        total = torch.zeros((), device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        for _ in nbddp.progress(range(1000)): nbddp.log(total=total.add_(1))
        torch.cuda.set_sync_debug_mode("default")
        for _ in range(9000): nbddp.log(total=total.add_(1))
    """)
    assert notebook.value("[each['total'] for each in nbddp.history()]") == list(range(1, 10_001))
    assert "GPU 2 MiB" in result.displays[0]["text/html"]


@pytest.mark.gpu(1)
def test_replicas_on_a_gpu_are_compared(notebook):
    notebook.run("%%ddp --devices 0,0\nmodel = nbddp.wrap(torch.nn.Linear(99, 99).bfloat16())")
    assert notebook.value("nbddp.findings()") == []
    notebook.run("%%ddp\nmodel.module.bias.data += nbddp.rank()")
    assert notebook.value("[each.code for each in nbddp.findings()]") == ["diverged"]


@pytest.mark.gpu(2)
@pytest.mark.parametrize(("place", "codes"), [("0", ["wrong-device"]), ("nbddp.device()", [])])
def test_models_on_one_gpu_are_named(notebook, place, codes):
    notebook.run(f"%%ddp -n 2\nmodel = torch.nn.Linear(1, 1).to({place})")
    assert notebook.value("[each.code for each in nbddp.findings()]") == codes
