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


@pytest.mark.gpu(2, simulated=True)
@pytest.mark.parametrize("loader", ["nbddp.DataLoader(data, 2, pin_memory=True)", "stock"])
def test_watching_adds_no_wait_for_the_gpu_to_a_step(notebook, loader):
    result = notebook.run(f"""
        %%ddp
        from simulated_gpu_backend import count
        data, model = torch.rand(600, 4), nbddp.wrap(torch.nn.Linear(4, 4))
        optimizer, waits = torch.optim.AdamW(model.parameters()), []
        sampler = torch.utils.data.DistributedSampler(data)
        stock = torch.utils.data.DataLoader(data, 2, sampler=sampler, pin_memory=True)
        # The reducer waits by itself in its first ten steps, and in one of so many.
        model._set_ddp_runtime_logging_sample_rate(10**6)
        for _ in range(11): model(data[:2].cuda()).sum().backward()
        for x in nbddp.progress({loader}):
            waits.append(count("waits"))
            torch.cuda._sleep(10_000_000)
            loss = model(x.cuda(non_blocking=True)).sum()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            nbddp.log(loss=loss)
    """)
    assert len(result.widget_values) > 1
    assert notebook.by_rank("(len(waits), waits[-1] - waits[0])") == [(150, 0)] * 2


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
