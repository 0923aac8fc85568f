import pytest


@pytest.mark.gpu(2, simulated=True)
def test_a_node_with_rocm_chooses_within_its_own_hip_visible_devices(notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'nbddp._agent.torchrun' in ' '.join(sys.orig_argv):\n"
        "    import torch\n"
        "    torch.version.hip = '7.0'\n"
    )
    (launcher := tmp_path / "launcher").write_text(
        f'shift\nexport HIP_VISIBLE_DEVICES=3,2 PYTHONPATH={tmp_path}:$PYTHONPATH\nexec "$@"\n'
    )
    notebook.run(f"%ddp start --devices 1 --hosts node --launcher 'sh {launcher} {{host}}' --listen 127.0.0.1")
    assert notebook.by_rank("__import__('os').environ['HIP_VISIBLE_DEVICES']") == ["2"]
