"""Whether an ordinary cell reads a variable's values, or only edits or holds it."""

import pytest

from nbddp._introspect.cell_uses import DATA, UseKind, find_uses


def reads_weights(cell):
    uses = [use for use in find_uses(cell) if use.name == "model" and use.kind is UseKind.READ]
    return any(use.labels is None or DATA in use.labels for use in uses)


@pytest.mark.parametrize(
    "cell",
    [
        "model.save_pretrained('out')",
        "model.eval()(x)",
        "torch.save(model.state_dict(), 'out')",
        "for weight in model.parameters(): print(weight.sum())",
        "model.bias += 1",
        "def show(): return model\nshow()",
    ],
)
def test_a_read(cell):
    assert reads_weights(cell)


@pytest.mark.parametrize(
    "cell",
    [
        "model.eval()",
        "model.head = torch.nn.Identity()",
        "model = model.cpu()",
        "torch.nn.init.zeros_(model.bias)",
        "for name, weight in model.named_parameters(): weight.requires_grad = 'head' in name",
        "print(sum(weight.numel() for weight in model.parameters() if weight.requires_grad))",
        "optimizer = torch.optim.SGD(model.parameters())",
        "def show(): return model",
        "for model in models: model(x)",
        "del model",
    ],
)
def test_no_read(cell):
    assert not reads_weights(cell)
