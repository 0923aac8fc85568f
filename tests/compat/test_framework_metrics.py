"""Metrics pass through what nbddp patches in the frameworks. test_frameworks.py checks that in real training."""

import pytest

from nbddp._compat import lightning, transformers


@pytest.fixture
def recorded():
    calls = []
    for framework in (lightning, transformers):
        framework.follow_metrics(lambda step, metrics: calls.append((step, metrics)))
    yield calls
    for feature in (*lightning.METRICS.values(), *lightning.FABRIC_METRICS.values(), transformers.METRICS):
        feature.unpatch()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "names", [("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")]
)
def test_a_trainer_and_a_fabric_without_loggers(recorded, names):
    package, fabric = map(pytest.importorskip, names)
    connector = package.Trainer(accelerator="cpu", logger=False)._logger_connector
    connector.log_metrics({"a": 1})
    connector.log_metrics({"a": 2}, step=5)
    connector.log_metrics({"a": 3, "step": 9})
    fabric.Fabric(accelerator="cpu").log("b", 4)
    assert recorded == [(0, {"a": 1}), (5, {"a": 2}), (9, {"a": 3, "step": 9}), (None, {"b": 4})]


def test_only_the_first_process_of_a_transformers_trainer(recorded):
    callbacks = pytest.importorskip("transformers.trainer_callback")
    handler = callbacks.CallbackHandler([callbacks.DefaultFlowCallback], None, None, None, None)
    for is_first in (True, False):
        state = callbacks.TrainerState(global_step=7, is_world_process_zero=is_first)
        handler.on_log(None, state, callbacks.TrainerControl(), {"loss": 1})
    assert recorded == [(7, {"loss": 1})]
