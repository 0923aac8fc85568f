"""What nbddp knows about the insides of Lightning, which is installed under two names."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from .. import _log
from .registry import Feature
from .relocation import NotRelocatable, Reducer, Reduction, guarded, without

# It chooses a Trainer's devices and strategy, and keeps only the outcome.
_CONNECTOR = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
_LOOPS = ("fit_loop:_FitLoop", "evaluation_loop:_EvaluationLoop", "prediction_loop:_PredictionLoop")
_LOADERS = ("_combined_loader", "_data_fetcher")
_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_RECORDED = "_nbddp_arguments"
_STARTS_PROCESSES = re.compile(r"\Addp_(notebook|fork|spawn)")

RELOCATION = {
    package: Feature(
        f"sending a Trainer of {package}",
        'Make the Trainer in the %%ddp cell, with `strategy="ddp"`.',
        needs=[f"{package}.loops.{loop}.{name}" for loop in _LOOPS for name in _LOADERS],
        patches=[f"{package}.{_CONNECTOR}.__init__", f"{fabric}.connector:_Connector.__init__"],
    )
    for package, fabric in _FABRICS.items()
}

_NO_CHART = "What it logs gets no chart. Call `nbddp.log` as well."
METRICS = {
    package: Feature(
        f"following the metrics of {package}",
        _NO_CHART,
        needs=[f"{package}.loops.training_epoch_loop:_TrainingEpochLoop._batches_that_stepped"],
        patches=[f"{package}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector.log_metrics"],
    )
    for package in _FABRICS
}
FABRIC_METRICS = {
    fabric: Feature(f"following the metrics of {fabric}", _NO_CHART, patches=[f"{fabric}.fabric:Fabric.log_dict"])
    for fabric in _FABRICS.values()
}


def follow_metrics(record: Callable[[Any, Mapping[str, Any]], None]) -> None:
    """From now on, `record` gets the step and the values that go to the loggers, even where there are none."""

    def from_trainer(connector: Any, metrics: Any, step: Any = None) -> None:
        default = connector.trainer.fit_loop.epoch_loop._batches_that_stepped
        record(metrics.get("step", default) if step is None else step, metrics)

    def from_fabric(_: Any, metrics: Any, step: Any = None) -> None:
        record(step, metrics)

    def wrap(pass_on: Callable[..., None], stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def log(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            pass_on(*args, **kwargs)

        return log

    for features, pass_on in ((METRICS, from_trainer), (FABRIC_METRICS, from_fabric)):
        for package, feature in features.items():
            wrapper = functools.partial(wrap, feature.or_else(None)(pass_on))
            feature.patch_once_imported(package, dict.fromkeys(feature.patches, wrapper))


def record_arguments(in_rank: bool) -> None:
    """From now on, so that another process can choose again. In a rank, no strategy starts processes of its own."""

    def wrap(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def init(connector: Any, *args: Any, **kwargs: Any) -> None:
            if not args:
                setattr(connector, _RECORDED, dict(kwargs))
            if in_rank and "strategy" in kwargs:
                kwargs["strategy"] = _for_rank(kwargs["strategy"])
            stock(connector, *args, **kwargs)
            ranks = int(os.environ.get("WORLD_SIZE", 1)) if in_rank else 1
            if ranks > 1 and kwargs.get("devices") == "auto" and not connector.strategy.launcher:
                _log.warn_once(
                    f"Lightning chose one device, so each rank works alone. To join them: `devices={ranks}`."
                )

        return init

    for package, feature in RELOCATION.items():
        feature.patch_once_imported(package, dict.fromkeys(feature.patches, wrap))


def _for_rank(strategy: Any) -> Any:
    if isinstance(strategy, str):
        return _STARTS_PROCESSES.sub("ddp", strategy)
    if hasattr(strategy, "_start_method"):
        strategy._start_method = "popen"
    return strategy


def _refuse_if_parallel(owner: Any, to_ranks: bool, call: str = "Fabric") -> None:
    if to_ranks and owner.strategy.launcher:
        raise NotRelocatable("would start processes of its own in each rank", [call])


def _reduce_connector(connector: Any, to_ranks: bool) -> Reduction | None:
    if _RECORDED not in vars(connector):  # It was made before the extension was loaded.
        _refuse_if_parallel(connector, to_ranks, "Trainer")
        return None
    strategy = connector.strategy
    trained = strategy.lightning_module, strategy.optimizers, strategy.lr_scheduler_configs
    set_up = functools.partial(_set_up_connector, to_ranks, trained, strategy.precision_plugin.state_dict())
    return without(connector, vars(connector).keys() - {_RECORDED}, set_up)


def _set_up_connector(in_rank: bool, trained: Any, precision: Any, connector: Any, state: dict[str, Any]) -> None:
    alone = {} if in_rank else {"strategy": "auto", "devices": 1, "num_nodes": 1, "sync_batchnorm": False}
    type(connector).__init__(connector, **state[_RECORDED] | alone)
    vars(connector).update(state)
    module, connector.strategy.optimizers, connector.strategy.lr_scheduler_configs = trained
    if module is not None:
        connector.strategy.connect(module)
    if precision:
        connector.strategy.precision_plugin.load_state_dict(precision)


def _reduce_loop(loop: Any, to_ranks: bool) -> Reduction:
    """Its loaders are for the sender's share of the data, and its running totals are tied to the sender's strategy."""
    results: Any = vars(loop).get("_results")
    kind: Any = type(results)
    new_results = None if results is None else functools.partial(kind, results.training)
    return without(loop, [*_LOADERS, "_results"], functools.partial(_set_up_loop, new_results))


def _set_up_loop(new_results: Callable[[], Any] | None, loop: Any, state: dict[str, Any]) -> None:
    vars(loop).update(state | dict.fromkeys(_LOADERS), _results=new_results() if new_results else None)


def _reducers(package: str) -> dict[str, Reducer]:
    reducers: dict[str, Reducer] = {f"{package}.{_CONNECTOR}": _reduce_connector}
    reducers[f"{package}.loops.training_epoch_loop:_TrainingEpochLoop"] = _reduce_loop
    reducers[f"{_FABRICS[package]}.fabric:Fabric"] = _refuse_if_parallel
    return guarded(
        RELOCATION[package], "Trainer", reducers | {f"{package}.loops.{loop}": _reduce_loop for loop in _LOOPS}
    )


REDUCERS = {name: reduce for package in _FABRICS for name, reduce in _reducers(package).items()}
NEEDS_RANKS = ("is not compatible with an interactive environment",)
