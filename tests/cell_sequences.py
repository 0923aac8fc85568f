"""Random sequences of ordinary and %%ddp cells, each compared with the same cells in a plain notebook."""

import random
import re

SETUP = """
import collections, copy, types
import numpy as np, torch, nbddp
from torch import nn

def new_model(n):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    for at, weight in enumerate(model.parameters()):
        weight.data.copy_(torch.arange(weight.numel()).view_as(weight).add(n + at).sin())
    return model

def train(net, opt):
    net.zero_grad()
    net(torch.ones(2)).square().sum().backward()
    opt.step()

def show(x):
    if isinstance(x, nn.Module):
        x = getattr(x, "module", x)
        layers = [(type(each).__name__, each.training) for each in x]
        return layers, [(show(each), each.requires_grad) for each in x.parameters()]
    if isinstance(x, torch.optim.Optimizer):
        return x.param_groups[0]["lr"], show(x.param_groups[0]["params"]), show(list(x.state.values()))
    if isinstance(x, torch.optim.lr_scheduler.LRScheduler):
        return x.last_epoch, x.optimizer.param_groups[0]["lr"]
    if isinstance(x, torch.Tensor | np.ndarray):
        return [round(each, 4) for each in x.reshape(-1).tolist()]
    if isinstance(x, dict):
        return [(key, show(each)) for key, each in x.items()]
    if isinstance(x, list | tuple):
        return [show(each) for each in x]
    return show(vars(x)) if hasattr(x, "__dict__") else x

class Trainer:
    factor = 1
    def __init__(self, *parts): self.cfg, self.ns, self.counts, self.model = parts
    def rate(self): return self.cfg["lr"] * self.factor * scale(1)

def scale(x): return x * step
step, items, tags, arr, t = 1, [0], {"inner": [torch.zeros(1)]}, np.zeros(2), torch.zeros(2)
cfg, ns, counts = {"lr": 1, "layers": [1]}, types.SimpleNamespace(a=0, b=0), collections.defaultdict(int)
model = ddp = new_model(0)
opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
trainer, alias, head = Trainer(cfg, ns, counts, model), [0], model[2]
"""
NEW_OPTIMIZER = "opt = torch.optim.SGD(model.parameters(), 0.0{n}, momentum=0.5)"

# By theme: the cells, which either side may run, and the expressions that show their results.
THEMES = {
    "containers": (
        [
            *("items = [{n}]", "items.append({n})", "items.clear()", "items += [{n}]", "alias = items"),
            *("alias.append({n})", "alias = tags['inner']", "tags['inner'].append({n})", "tags['k{bit}'] = {n}"),
            *("tags = {{'inner': items}}", "tags.pop('k0', None)", "step = {bit}", "step += 1"),
        ],
        ["items", "alias", "tags", "step"],
    ),
    "configs": (
        [
            *("cfg['lr'] = {n}", "cfg['lr'] = 1", "cfg['lr'] *= 2", "cfg['layers'].append({n})", "ns.a = {n}"),
            *("ns.b = {bit}", "ns.a += 1", "counts['x{bit}'] += 1", "trainer.cfg['new'] = {n}", "trainer.ns.b = {n}"),
            *("cfg = {{'lr': {n}, 'layers': []}}", "trainer = Trainer(cfg, ns, counts, None)", "trainer.ns = ns"),
            *("alias = cfg['layers']", "alias.append({n})", "Trainer.factor = {n}", "step = {n}"),
            *("def scale(x): return x * step + {n}", "ns = copy.copy(ns)"),
        ],
        ["cfg", "ns", "counts", "trainer.cfg", "trainer.ns", "trainer.counts", "trainer.rate()", "alias"],
    ),
    "arrays": (
        [
            *("arr[0] = {n}", "arr += 1", "arr = arr * 2 + 1", "arr[:] = 0", "t.add_(1)", "t.zero_()", "t[1] = {n}"),
            *("t = torch.full((2,), {n}.0)", "alias = [arr, t]", "tags['t'] = t", "t.data.fill_({bit})"),
        ],
        ["arr", "t", "alias", "tags"],
    ),
    "models": (
        [
            *("R:train(ddp, opt)", "R:train(ddp, opt); sched.step()", "R:train(ddp, opt)", "train(model, opt)"),
            *("R:ddp = nbddp.wrap(model)", "model.eval()", "model.train()", "model[1] = nn.ReLU()"),
            *("opt.param_groups[0]['lr'] = 0.0{n}", "for group in opt.param_groups: group['lr'] *= 0.5"),
            *("model.load_state_dict(new_model({bit}).state_dict())", "nn.init.constant_(model[2].bias, {n})"),
            *("K:model[0].bias.requires_grad_(bool({bit}))", "K:model[2].weight = model[0].weight", "head = model[2]"),
            *("model = model.cpu()", "model = ddp = new_model({n}); " + NEW_OPTIMIZER, NEW_OPTIMIZER),
            *("sched = torch.optim.lr_scheduler.LinearLR(opt, 0.1)", "alias = opt.param_groups[0]"),
        ],
        ["model", "ddp", "opt", "sched", "[*head.parameters()]", "trainer.model"],
    ),
}


def generate(seed):
    """Each step is a kind, "K", "R", "K?", "R?" or "magic", and its code. Those with a question mark show a value."""
    rng = random.Random(seed)
    theme = rng.choice([*THEMES, "models"])
    cells, shown = THEMES[theme]
    names = sorted({re.search(r"\w+", each)[0] for each in shown} - {"ddp"})
    steps = [("R?", each) for each in rng.sample(shown, rng.randint(1, len(shown)))]
    for n in range(1, rng.randint(3, 8)):
        if (chance := rng.random()) < 0.15:
            steps.append(("magic", f"%ddp {rng.choice(['pull', 'pull', 'push'])} {rng.choice(names)}"))
        elif chance < 0.3:
            steps.append((rng.choice(["K?", "R?"]), rng.choice(shown)))
        else:
            side, code = re.fullmatch(r"(?:([KR]):)?(.*)", rng.choice(cells), re.DOTALL).groups()
            steps.append((side or rng.choice("KR"), code.format(n=n, bit=rng.randint(0, 1))))
    return [*steps, *(("R?", each) for each in shown), *(("K?", each) for each in rng.sample(shown, 2))]


def compare(notebook, steps):
    """Returns "matches", "cured" or "says so", or fails if a value differs with no line before it.

    If a cell that only shows a value is told to pull, it does. It must then match, which makes it "cured".
    """
    plain, outcome = {"__name__": "plain"}, "matches"
    exec(SETUP, plain)
    notebook.run(f"%ddp stop\n{SETUP}\n%ddp start -n 2")
    for at, (kind, code) in enumerate(steps):
        story = "\n".join(f"{kind:6}{code}" for kind, code in steps[: at + 1])
        if kind.endswith("?"):
            expected, code = repr(plain["show"](eval(code, plain))), f"print(repr(show({code})))"
        elif kind != "magic":
            try:
                exec(code, plain)
            except (AttributeError, KeyError):  # Such as appending to what has become a dict.
                return outcome
        result = notebook.start(f"%%ddp\n{code}\npass" if kind[0] == "R" else f"{code}\npass").finish()
        if kind == "magic" and "has no variable" in result.traceback:  # Nothing has been sent under that name.
            continue
        if kind == "K?" and (advice := re.search(r"`(%ddp pull [^`]*)`", result.stderr)):
            cure = advice[1]
            if notebook.run(cure).notes:
                return "says so"
            story, outcome = f"{story}\n      {cure}", "cured"
            result = notebook.run(code)
            assert not result.notes, f"The advice did not work:\n{story}\n{result.notes}"
        if result.error or result.notes:
            assert not result.error, f"{story}\n{result.traceback}"
            return "says so"
        if kind.endswith("?"):
            lines = [expected, f"[rank 1] {expected}"] if kind == "R?" else [expected]
            assert result.lines == lines, f"It differs in silence:\n{story}\n{result.lines}\n{expected}"
    return outcome
