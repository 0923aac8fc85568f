"""The notebooks as tests: nbval runs each on the CPU and compares every output with the stored one."""

import functools
import os
import re

import fashion
import pytest
from harness import EXHAUSTIVE, need, strays
from nbval.plugin import IPyNbCell, IPyNbFile

os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_TELEMETRY="1")

_ON_SPEED = re.compile(r".*(nbddp doctor,|DoctorWarning:) (slow-worker-start|data-bound): .*\nFix: .*\n")
# bitsandbytes says this only on some processors.
_ON_PROCESSOR = re.compile(r"Failed to load CPU gemm_4bit_forward .*\n")
_FINDING = re.compile(r"nbddp doctor, .*\nFix: .*")
_compare, _get_message = IPyNbCell.compare_outputs, IPyNbFile.get_kernel_message
# The last text of each display in this cell. nbval itself ignores updates, which is how findings reach a dashboard.
_last_texts = {}


def _without_machine_notices(outputs):
    """Whether these arise depends on the machine, and nbval's own masks cannot take a whole output away."""
    for output in outputs:
        if output.get("name") == "stderr":
            output["text"] = _ON_PROCESSOR.sub("", _ON_SPEED.sub("", output["text"]))
    return [output for output in outputs if output.get("text") != ""]


def _noting_updates(file, *arguments, **options):
    message = _get_message(file, *arguments, **options)
    if display := message["content"].get("transient", {}).get("display_id"):
        _last_texts[display] = message["content"]["data"].get("text/plain", "")
    return message


def _findings(cell, texts):
    return [cell.sanitize(each) for each in _FINDING.findall(_ON_SPEED.sub("", "\n".join([*texts, ""])))]


def _compare_with_findings(cell, new, stored):
    stored_texts = (output.get("data", {}).get("text/plain", "") for output in stored)
    assert _findings(cell, _last_texts.values()) == _findings(cell, stored_texts)
    return _compare(cell, *map(_without_machine_notices, (new, stored)))


IPyNbCell.compare_outputs, IPyNbFile.get_kernel_message = _compare_with_findings, _noting_updates


def pytest_ignore_collect(collection_path):
    """It takes as long as three others, and test_set_up_in_the_kernel.py trains with the same libraries."""
    return None if EXHAUSTIVE or "lora" not in collection_path.name else True


def pytest_runtest_setup(item):
    _last_texts.clear()
    if "fashion" in item.path.name:
        need(fashion.FOLDER.exists(), "Debian's dataset-fashion-mnist")
    if "lora" in item.path.name and (reason := _why_not_on_hub("distilbert/distilgpt2")):
        pytest.skip(f"needs distilbert/distilgpt2 from huggingface.co: {reason}")


@functools.cache
def _why_not_on_hub(model):
    import huggingface_hub

    try:
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(model, name, etag_timeout=10)
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        return type(error).__name__
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    yield
    if nextitem is None or nextitem.parent is not item.parent:
        assert not strays()
