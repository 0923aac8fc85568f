"""Follow optimizers' steps and the traffic between ranks, to know what trains, with whom, and on which gradients."""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ... import distributed
from ..._compat import torch_distributed, torch_training
from ..doctor.evidence import TrackedOptimizer
from . import labels, wrapped_models

_STARVED_STEPS = 3
# An optimizer that has had gradients for this many steps in a row is then looked at after so many more only.
_TRUSTED_AFTER, _TRUSTED_FOR = 16, 7
_MOST_TRAINEES = 16
# What is trained without an optimizer.
_BY_HAND = 0


class _Account:
    """One optimizer in one run. It does not keep the optimizer alive."""

    def __init__(self, serial: int, optimizer: Any, has_peers: bool) -> None:
        self.serial, self.optimizer = serial, weakref.ref(optimizer)
        self.variable = next(iter(labels.variables(lambda value: value is optimizer)), None)
        self.name = f"`{self.variable}`" if self.variable else f"the {type(optimizer).__name__} optimizer"
        weights = list(_weights(optimizer))
        self.largest = max((weight.numel() for weight in weights), default=0)
        self.is_model = any(isinstance(weight, torch.nn.Parameter) for weight in weights)
        self.gpus = frozenset(weight.device.index for weight in weights if weight.is_cuda)
        self.team, self.joins = wrapped_models.team_of(weights) if has_peers else (None, False)
        self.steps = self.starved = self.streak = 0
        self.fed = False
        # The steps in a row that had gradients, and those still to be taken on trust.
        self.sound = self.trusted = 0
        # As of its last step: autograd's count, all optimizers' steps with gradients, and a gradient with its version.
        self.nodes = self.fed_steps = 0
        self.gradient: tuple[weakref.ref[Any], int] | None = None
        self.digest: int | None = None

    def has_new_gradient(self, optimizer: Any) -> bool:
        if (gradient := _first_gradient(optimizer)) is None:
            return False
        # With `model.zero_grad()`, a replaced model's last gradients stay for good.
        old = self.gradient
        return not old or old[0]() is not gradient or old[1] != torch_training.versions(_gradients(optimizer))

    def note_gradient(self, optimizer: Any) -> None:
        gradient = _first_gradient(optimizer)
        same = gradient is not None and self.gradient and self.gradient[0]() is gradient
        # Only where gradients stay from step to step are all of them looked at.
        version = torch_training.versions(_gradients(optimizer)) if same else -1
        self.gradient = None if gradient is None else (weakref.ref(gradient), version)


class Training:
    """`latest` is the serial of the optimizer that stepped last."""

    def __init__(self, has_peers: bool) -> None:
        self._has_peers = has_peers
        self.steps = 0
        self.latest: int | None = None
        self._accounts: dict[int, _Account] = {}
        self._serials = itertools.count(_BY_HAND + 1)
        self._fed_steps = 0
        self._by_hand: TrackedOptimizer | None = None
        self._glimpse: wrapped_models.WeightSample | None = None
        # As of the first step. What comes before it, such as a broadcast of the weights, keeps nothing in step.
        self._began = self._collectives = 0
        self._only_small_talk = False

    def stepped(self, optimizer: Any, finished: bool) -> bool:
        """Before and after each step. Returns whether there is news for the doctor."""
        account = self._account(optimizer)
        # A closure makes the gradients within the step, and some optimizers clear them there.
        account.fed = account.trusted > 0 or (account.fed and finished) or account.has_new_gradient(optimizer)
        if not finished:
            return False
        if not self.steps:
            self._began, self._collectives = time.time_ns(), self._count_collectives()
        self.steps += 1
        self.latest = account.serial
        account.steps += 1
        self._fed_steps += account.fed
        account.sound = account.sound + 1 if account.fed else 0
        if account.sound >= _TRUSTED_AFTER:
            account.trusted = account.trusted - 1 if account.trusted else _TRUSTED_FOR
            if account.trusted:
                return False
        account.note_gradient(optimizer)
        nodes, account.nodes = account.nodes, torch_training.autograd_nodes()
        if account.fed:
            account.streak = account.starved = 0
        elif nodes != account.nodes:  # Or it needs no gradients, or a CUDA graph makes them.
            if not account.streak:
                account.fed_steps = self._fed_steps
            account.streak += 1
            if account.streak == _STARVED_STEPS and self._is_stale(account, optimizer):
                account.starved = account.streak
                return True
            account.starved = account.streak if account.starved else 0
            if account.starved and account.fed_steps != self._fed_steps and _is_in_a_model(optimizer):
                account.starved = 0
        return False

    def trained_by_hand(self, first: bool) -> int | None:
        """Called after a pass's first two batches, if they led to no step. Whether a wrapped model changed anyway."""
        if self._by_hand or not self._has_peers:
            return _BY_HAND if self._by_hand else None
        glimpse, self._glimpse = self._glimpse, wrapped_models.WeightSample() if first else None
        if first or not glimpse or not (team := glimpse.team_that_moved()):
            return None
        self._by_hand = TrackedOptimizer(_BY_HAND, "", 0, team=team)
        return _BY_HAND

    def conclude(self) -> None:
        """In the thread that trained, once the run has ended well."""
        alone = [account for account in self._accounts.values() if self._has_peers and not account.team]
        if not alone or not (count := self._count_collectives() - self._collectives):
            return
        sizes = torch_distributed.collective_sizes(self._began)
        least = max(2, min(account.largest for account in alone))
        self._only_small_talk = len(sizes) >= count and max(sizes, default=0) < least
        for account in alone:
            if optimizer := account.optimizer():
                account.digest = wrapped_models.digest(list(_weights(optimizer)))

    def trainees(self) -> tuple[TrackedOptimizer, ...]:
        found = [
            TrackedOptimizer(
                each.serial, each.name, each.steps, each.starved, each.team, each.joins, each.is_model, each.digest
            )
            for each in list(self._accounts.values())
            if each.steps
        ]
        return (*found, self._by_hand) if self._by_hand else tuple(found)

    def may_have_synced(self) -> bool:
        return not self._only_small_talk and self._count_collectives() != self._collectives

    def gpus(self) -> frozenset[int]:
        return frozenset(gpu for account in list(self._accounts.values()) for gpu in account.gpus)

    def _account(self, optimizer: Any) -> _Account:
        account = self._accounts.get(id(optimizer))
        if account is None or account.optimizer() is not optimizer:
            if account:
                # Its optimizer has gone, and another has come to have that id.
                self._accounts[-account.serial] = account
            account = self._accounts[id(optimizer)] = _Account(next(self._serials), optimizer, self._has_peers)
            gone = [key for key, each in self._accounts.items() if each.optimizer() is None]
            for key in gone[_MOST_TRAINEES:]:
                del self._accounts[key]
        return account

    def _is_stale(self, account: _Account, optimizer: Any) -> bool:
        # Where others do train, this one may be for a part that is frozen, or whose turn has not come.
        return account.fed_steps == self._fed_steps or (bool(account.variable) and not _is_in_a_model(optimizer))

    def _count_collectives(self) -> int:
        if not self._has_peers or distributed.world_size() == 1:
            return 0
        with contextlib.suppress(RuntimeError):  # The main thread may be making a group.
            groups = torch_distributed.process_groups().values()
            backends = [backend for group in groups for backend in torch_distributed.backends(group).values()]
            return sum(map(torch_distributed.sequence_number, backends))
        return -1


def _weights(optimizer: Any) -> Iterator[Any]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _gradients(optimizer: Any) -> Iterator[Any]:
    return (weight.grad for weight in _weights(optimizer) if weight.grad is not None)


def _first_gradient(optimizer: Any) -> Any:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if (gradient := weight.grad) is not None:
                return gradient
    return None


def _is_in_a_model(optimizer: Any) -> bool:
    """Whether a variable of the notebook holds its first parameter."""
    first = next(_weights(optimizer))

    def holds(value: Any, depth: int = 1) -> bool:
        if issubclass(type(value), torch.nn.Module):
            return any(weight is first for weight in value.parameters())
        if depth and type(value) in (list, tuple, dict) and len(value) <= 64:
            return any(holds(item, 0) for item in (value.values() if isinstance(value, dict) else value))
        return value is first

    return bool(labels.variables(holds))
