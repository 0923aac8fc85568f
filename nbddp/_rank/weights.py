"""Load the kernel's weights into a model that a background run trains, which keeps its wrapper, shards and modes."""

from __future__ import annotations

from typing import Any

from .._compat import torch_fsdp
from .._introspect import notebook
from .._serialization import tensors
from ..errors import SendError


def load(name: str, state: dict[str, Any], settings: dict[str, dict[str, object]]) -> bool:
    """`settings` has plain attributes by layer. Returns False if this rank has no model of that name."""
    if not tensors.is_model(model := notebook.lookup(name)):
        return False
    # It takes a second to import.
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

    # After a forward pass with no backward one, the outermost holds gathered copies.
    for part in torch_fsdp.under_fsdp2(model.modules()):
        part.reshard()
    own, given = _shapes(get_model_state_dict(model)), _shapes(state)
    if differing := [key for key in own | given if own.get(key, False) != given.get(key, False)]:
        raise SendError(
            f"The kernel's `{name}` does not fit the model that the background run trains: `{differing[0]}` differs. "
            "Nothing was changed. To train another model, end the run first."
        )
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))
    for path, part in tensors.unwrapped(model).named_modules():
        vars(part).update({key: value for key, value in settings.get(path, {}).items() if key in vars(part)})
    return True


def _shapes(state: dict[str, Any]) -> dict[str, object]:
    return {key: getattr(value, "shape", None) for key, value in state.items()}
