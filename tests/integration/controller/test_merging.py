"""Changes in place merge by part, and an ordinary cell that uses an old copy is told so."""

import re

import pytest

KEPT = "`{0}` changed in the kernel and also in the ranks; the ranks keep theirs. `%ddp push {0}` replaces it."
OLD = "This cell used an old copy of `{0}`, which the ranks have changed. Run `%ddp pull {1}`, and then the cell again."
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))]
DEFINE = """
import copy
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.BatchNorm1d(2), nn.Linear(2, 2))
opt, initial = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), copy.deepcopy(model.state_dict())
def train(net, opt):
    for _ in range(2):
        net.zero_grad()
        net(torch.rand(4, 2, device=nbddp.device())).sin().mean().backward()
        opt.step()
def weights(net): return [each.tolist() for each in net.parameters()]
"""


@pytest.fixture
def trained(notebook):
    notebook.run(DEFINE)
    notebook.run("%%ddp -n 2\nddp = nbddp.wrap(model)\ntrain(ddp, opt)")
    return notebook


def quietly(notebook, *cells):
    for cell in cells:
        assert notebook.run(cell).stderr == "", cell


def follow(notebook, note):
    return notebook.run(re.search("`(%ddp [^`]*)`", note)[1])


def assert_trains_alike(notebook, net="ddp"):
    before = notebook.by_rank(f"weights({net})")[0]
    quietly(notebook, f"%%ddp\ntrain({net}, opt)")
    one, other = notebook.by_rank(f"weights({net})")
    assert one == other != before


@pytest.mark.parametrize("device", DEVICES)
def test_tweaks_land_on_a_trained_model_and_undo_nothing(trained, device):
    tweaks = {
        "opt.param_groups[0]['lr'] = 0.5": "opt.param_groups[0]['lr'] == 0.5 and len(opt.state) == 6",
        "torch.optim.lr_scheduler.LinearLR(opt, 0.1);": "opt.param_groups[0]['lr'] == 0.05",
        "for group in opt.param_groups: group['momentum'] = 0.25": "opt.param_groups[0]['momentum'] == 0.25",
        "model[0].bias.requires_grad_(False);": "not ddp.module[0].bias.requires_grad",
        "model.eval();": "not ddp.module[2].training",
        "model[1] = nn.ReLU()": "type(ddp.module[1]) is nn.ReLU",
        "for weight in model.parameters(): weight.requires_grad = True": "ddp.module[0].bias.requires_grad",
        "model = model.cpu()": "ddp.module is model",
    }
    for tweak, holds in tweaks.items():
        before = trained.by_rank("weights(ddp)")
        quietly(trained, tweak, f"%%ddp\nassert {holds}")
        assert trained.by_rank("weights(ddp)") == before
        assert_trains_alike(trained)


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_or_tied_layer_is_averaged_like_the_others(trained, device):
    quietly(trained, "model[1] = nn.Linear(2, 2)\nopt.add_param_group({'params': model[1].parameters()})")
    assert_trains_alike(trained)
    assert trained.by_rank("ddp.module[1].weight.tolist()")[0] != trained.value("model[1].weight.tolist()")
    quietly(trained, "model[3].weight = model[0].weight", "%%ddp\nassert ddp.module[3].weight is ddp.module[0].weight")
    assert_trains_alike(trained)


@pytest.mark.parametrize("device", DEVICES)
def test_weights_loaded_in_the_kernel_reach_a_wrapper_and_a_pull_is_the_new_base(notebook, device):
    notebook.run(f"{DEFINE}best = {{name: each + 1 for name, each in initial.items()}}")
    notebook.run("%%ddp -n 2\nddp = nbddp.wrap(model)")
    quietly(notebook, "model.load_state_dict(best);", "%%ddp\nassert ddp.module[2].running_mean.tolist() == [1, 1]")
    best = notebook.value("weights(model)")
    assert notebook.by_rank("weights(ddp)") == [best] * 2
    quietly(notebook, "%%ddp -o model\ntrain(ddp, opt)", "model.load_state_dict(best);", "%%ddp -o model\nddp;")
    assert notebook.by_rank("weights(ddp)") == [notebook.value("weights(model)")] * 2 == [best] * 2
    assert_trains_alike(notebook)


@pytest.mark.parametrize("net", ["ddp", "model"])
def test_writes_to_a_model_land_all_or_not_at_all_and_the_advice_works(notebook, net):
    notebook.run(f"{DEFINE}model[0].requires_grad_(False);")
    notebook.run(f"%%ddp -n 2\n{net} = nbddp.wrap(model)\nopt = torch.optim.SGD({net}.parameters(), 0.1)")
    notebook.run(f"%%ddp\ntrain({net}, opt)")
    # The first leaves the kernel's weights as they were, and the second also writes some that were not trained.
    for write in ("model.load_state_dict(initial);", "model.load_state_dict({k: v * 2 for k, v in initial.items()});"):
        before = notebook.by_rank(f"weights({net})")
        notebook.run(write)
        (note,) = notebook.run(f"%%ddp\n{net};").notes
        assert note == KEPT.format("model") and notebook.by_rank(f"weights({net})") == before
        follow(notebook, note)
        assert notebook.by_rank(f"weights({net})") == [notebook.value("weights(model)")] * 2
        assert_trains_alike(notebook, net)


def test_pushing_an_optimizer_leaves_it_on_the_ranks_model(trained):
    trained.run("%%ddp -o model\nopt.param_groups[0]['lr'] = 0.01")
    before = trained.by_rank("weights(ddp)")
    trained.run("opt.param_groups[0]['lr'] = 0.2")
    (note,) = trained.run("%%ddp\nopt;").notes
    assert note == KEPT.format("opt")
    for _ in range(2):  # Once over an edit, and once as a new object.
        follow(trained, note)
        assert trained.by_rank("(opt.param_groups[0]['lr'], weights(ddp))") == [(0.2, each) for each in before]
    assert_trains_alike(trained)


def test_assigning_the_same_object_again_counts(notebook):
    cell = "from torch.nn import functional as F\nloss_fn, sizes = F.mse_loss, defaults"
    notebook.run(f"defaults = [1]\n{cell}")
    notebook.run("%%ddp -n 1\nloss_fn, sizes, F = F.l1_loss, [2], None")
    notebook.run(cell)
    assert notebook.by_rank("(loss_fn is F.mse_loss, sizes is defaults)") == [(True, True)]


HELD = {
    "types.SimpleNamespace(a=1)": ("x.a = 2", "x.a == 2"),
    "collections.defaultdict(list)": ("x['a'].append(1)", "x == {'a': [1]}"),
    "collections.OrderedDict(a=1, b=2)": ("x.move_to_end('a')", "list(x) == ['b', 'a']"),
    "collections.Counter()": ("x.update('aa')", "x['a'] == 2"),
    "collections.deque([1], 1)": ("x.append(2)", "list(x) == [2]"),
    "argparse.Namespace(a=1)": ("del x.a", "not vars(x)"),
    "Slotted()": ("x.a = 2", "x.a == 2"),
    "Slotted": ("x.extra = 2", "x.extra == 2"),
    "{1}": ("x.add(2)", "x == {1, 2}"),
    "([torch.ones(1)],)": ("x[0].append(2)", "x[0][1] == 2"),
    "list(range(2000))": ("x[5] = -1", "x[5] == -1"),
    "[Slotted() for _ in range(2000)]": ("x[5].a = 1", "x[5].a == 1"),
    "np.zeros(3)": ("x += 1", "x.sum() == 3"),
    "np.zeros(2**18)": ("x += 1", "x.sum() == 2**18"),
    "torch.zeros(2**19)": ("x += 1", "x.sum() == 2**19"),
    "torch.zeros(2).to_sparse()": ("x.add_(torch.ones(2).to_sparse())", "x.sum() == 2"),
    "bytearray(1)": ("x[0] = 7", "x[0] == 7"),
    "np.random.default_rng(0)": ("x.random()", "x.random() == np.random.default_rng(0).random(2)[1]"),
    "torch.Generator()": ("x.manual_seed(5)", "x.initial_seed() == 5"),
    "pd.DataFrame({'a': [1]})": ("x['b'] = 2", "x['b'].tolist() == [2]"),
    "functools.partial(dict, a=1)": ("x.keywords['a'] = 2", "x() == {'a': 2}"),
    "(lambda cell: lambda: cell)([1])": ("x().append(2)", "x() == [1, 2]"),
}


def test_a_change_reaches_every_holder_whatever_its_type(notebook):
    notebook.run("import argparse, collections, functools, types, pandas as pd\nclass Slotted: __slots__ = ('a',)")
    notebook.run("class Trainer: pass\n%ddp start -n 1")
    for make, (change, holds) in HELD.items():
        notebook.run(f"x = {make}\nsent = Trainer(); sent.x = x")
        notebook.run("%%ddp\nmade = Trainer(); made.x = sent.x")
        notebook.run(change)
        quietly(notebook, f"%%ddp\nassert (lambda x: {holds})(made.x), {make!r}\nassert made.x is sent.x")


def test_an_edit_that_cannot_be_sent_is_named_also_where_only_a_wrapper_is_read(trained):
    trained.run("model[0].lock = __import__('threading').Lock()")
    (note,) = trained.run("%%ddp\nddp;").notes
    assert note.startswith("The ranks keep their older `model`. `model.0.lock` is a _thread.lock")


def test_a_part_that_gets_a_name_later_is_the_ranks_part(trained):
    quietly(trained, "group = opt.param_groups[0]", "%%ddp\nassert group is opt.param_groups[0]")
    quietly(trained, "group['lr'] = 0.3", "%%ddp\nassert opt.param_groups[0]['lr'] == 0.3", "print(group['lr'])")


def test_a_cell_that_uses_an_old_copy_is_told_once_for_each_change(trained):
    trained.run("def save(): torch.save(model.state_dict(), 'model.pt')")
    for use in ("save()", "best = copy.deepcopy(model)", "model.eval(); print(weights(model))"):
        assert trained.run(use).notes == [OLD.format("model", "model")]
        quietly(trained, use, "%%ddp\nddp;", use, "%%ddp\ntrain(ddp, opt)")
    follow(trained, trained.run("save()").notes[0])
    quietly(trained, "save()", "model(torch.ones(3, 2));")
    assert trained.value("weights(model)") == trained.by_rank("weights(ddp)")[0]


def test_a_write_that_cannot_be_seen_and_a_name_that_the_ranks_assigned_draw_the_line(notebook):
    notebook.run("losses, step, config = [], 0, {'lr': 1, 'seen': 0}")
    notebook.run("%%ddp -n 2\nimport torch\nlosses.append(1); step += 5; config['seen'] += 1")
    quietly(notebook, "print(config['lr'], torch.__name__)", "config['lr'] = 2")
    for name, use in {"losses": "losses.clear()", "step": "step += 1", "config": "config['seen'] = 0"}.items():
        (note,) = notebook.run(use).notes
        assert note == OLD.format(name, name)
        follow(notebook, note)
        quietly(notebook, use)
    assert notebook.by_rank("(losses, step, config)") == [([], 6, {"lr": 2, "seen": 0})] * 2


def test_the_advised_pull_keeps_earlier_edits_and_drops_those_of_the_cell_that_runs_again(trained):
    trained.run("%%ddp\nopt.param_groups[0]['lr'] = 0.5")
    quietly(trained, "model.eval()\nmodel[3] = nn.Linear(2, 2)\nprint(model)")
    for cell in ("model.append(nn.ReLU()); weights(model);", "for group in opt.param_groups: group['lr'] *= 0.5"):
        assert follow(trained, trained.run(cell).notes[0]).notes == []
        quietly(trained, cell)
    seen = "(len(model), model.training, opt.param_groups[0]['lr'], len(opt.state))"
    assert trained.by_rank(seen) == [trained.value(seen)] * 2 == [(5, False, 0.25, 6)] * 2


@pytest.mark.gpu(2)
def test_optimizer_state_that_is_loaded_in_the_kernel_joins_its_weights_on_the_gpu(trained):
    quietly(trained, "%ddp pull model opt", "opt.load_state_dict(copy.deepcopy(opt.state_dict()))")
    assert_trains_alike(trained)


def test_hooks_gradients_and_wrappers_that_stay_behind_are_named(trained):
    assert "Call `opt.zero_grad()` with %%ddp" in trained.run("opt.zero_grad()").stderr
    trained.run("model[0].weight.register_hook(lambda grad: grad * 0);")
    assert "Register it in a %%ddp cell" in trained.run("%%ddp\nddp;").stderr
    assert "run `ddp = nbddp.wrap(model)` with %%ddp" in trained.run("%ddp push model").stderr
    quietly(trained, "%%ddp\nddp = nbddp.wrap(model)")
    assert_trains_alike(trained)


def test_a_submodule_from_before_a_pull_draws_the_line(notebook):
    notebook.run(f"{DEFINE}head = model[3]")
    quietly(notebook, "%%ddp -n 2 -o model\nmodel = nbddp.wrap(model)\ntrain(model, opt)", "weights(model);")
    (note,) = notebook.run("weights(head);").notes
    assert note == OLD.format("head", "head model")
    follow(notebook, note)
    assert (
        notebook.value("head is model[3]") and notebook.value("weights(model)") == notebook.by_rank("weights(model)")[0]
    )


def test_a_pull_that_drops_the_kernels_edit_says_so_and_spares_the_ranks(trained):
    trained.run("%ddp pull model")
    before = trained.value("weights(model)")
    trained.run("first = model[0]\nnn.init.zeros_(first.weight);")
    (note,) = trained.run("%ddp pull model").notes
    assert note.startswith("The pull replaced `model`")
    assert trained.by_rank("weights(ddp)")[0] == trained.value("weights(model)") == before


def test_what_the_ranks_changed_and_then_dropped_is_kept_if_small_and_named_if_a_model(notebook):
    notebook.run("sizes, model = [1], torch.nn.Linear(1, 1)\nconfig, parts = {'sizes': sizes}, [model]")
    notebook.run("%%ddp -n 1\nsizes.append(2); model.bias.data += 1\nsizes = model = None")
    assert notebook.by_rank("config") == [{"sizes": [1, 2]}]
    for cell in ("print(parts[0].bias)", "%%ddp\nparts;"):
        (note,) = notebook.run(cell).notes
        assert note.startswith("The ranks have dropped their copy of the weights in `parts`")


def test_a_cell_that_touches_nothing_of_the_ranks_does_not_ask_them(trained):
    trained.run("%env NBDDP_DEBUG=1\n%ddp status")
    try:
        assert "request" not in trained.run("print(len(initial), torch.ones(1))").stderr
        assert "request" in trained.run("print(model[0].bias)").stderr
    finally:
        trained.run("%env NBDDP_DEBUG=0")


def test_a_pulled_language_model_generates_and_saves_without_a_line(notebook):
    notebook.run("""
        import transformers
        transformers.logging.disable_progress_bar()
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, bos_token_id=0, eos_token_id=0)
        model, ids = transformers.GPT2LMHeadModel(config), torch.ones(1, 2, dtype=torch.long)
    """)
    train = "model(ids, labels=ids).loss.backward(); torch.optim.SGD(model.parameters(), 0.1).step()"
    notebook.run(f"%%ddp -n 1\n{train}")
    assert notebook.run("model.save_pretrained('out')").notes == [OLD.format("model", "model")]
    for cell in ("%ddp pull model", "model.eval().generate(ids, max_length=4)", "model.save_pretrained('out')"):
        assert notebook.run(cell).notes == [], cell
    assert notebook.run(f"%%ddp -o model\n{train}").notes == []


@pytest.mark.parametrize("item", ["[n]", "np.array([n])"])
def test_an_edit_far_down_a_long_list_arrives_though_the_item_is_a_variable_too(notebook, item):
    notebook.run(f"rows = [{item} for n in range(3000)]\nlast = rows[-1]")
    quietly(notebook, "%%ddp -n 2\nlast, rows;", "rows[-1][0] = -1")
    assert notebook.by_rank("int(rows[-1][0])") == [-1, -1]
    assert notebook.by_rank("rows[-1] is last") == [True, True]


def test_an_edit_to_such_an_item_is_no_change_of_the_ranks_to_the_list(notebook):
    notebook.run("rows = [{'y': 0} for _ in range(2000)]\nlast = rows[-1]")
    quietly(notebook, "%%ddp -n 2\nrows, last;")
    for value in (7, 8):
        quietly(notebook, f"last['y'] = rows[3]['y'] = {value}", "%%ddp\nlast;", "%%ddp\nrows;")
        assert notebook.by_rank("(rows[3]['y'], rows[-1]['y'], rows[-1] is last)") == [(value, value, True)] * 2


@pytest.mark.parametrize("width", [1, 200], ids=["a small pickle", "a large one"])
def test_the_splits_of_a_long_list_share_all_of_its_items(notebook, width):
    notebook.run(f"""
        rows = [{{"y": 0, "text": f"{{n:{width}}}"}} for n in range(12_000)]
        train, valid, best = rows[:11_000], dict(enumerate(rows[11_000:])), rows[11_500]
    """)
    cell = "for row in rows: row['y'] = 1\nsums = [sum(row['y'] for row in each) for each in (train, valid.values())]"
    quietly(notebook, f"%%ddp -n 2\n{cell}\nsums.append(best['y'])")
    assert notebook.by_rank("sums") == [[11_000, 1000, 1]] * 2


def test_very_many_instances_are_followed_as_one_part_but_for_those_with_another_owner(notebook):
    notebook.run("""
        import dataclasses
        @dataclasses.dataclass
        class Row: y: int
        data = {"rows": [Row(0) for _ in range(12_000)]}
        data["chosen"] = data["rows"][11_000]
        magics = get_ipython().magics_manager.registry["DdpMagics"]
        def followed(): return len(list(magics.group.variables.table.objects))
    """)
    quietly(notebook, "%%ddp -n 2\ndata;")
    anew = "data['rows'] = [Row(0) for _ in range(12_000)]\ndata['chosen'] = data['rows'][11_000]"
    for value in (1, 2, 3):
        quietly(notebook, *[anew, "%%ddp\ndata;"] * (value == 3))
        quietly(notebook, f"data['rows'][-1].y = data['chosen'].y = {value}", "%%ddp\ndata;")
        seen = "data['rows'][-1].y, data['chosen'].y, data['chosen'] is data['rows'][11_000]"
        assert notebook.by_rank(f"({seen})") == [(value, value, True)] * 2
        assert notebook.value("followed()") < 3000
    notebook.run("%%ddp\ndata['rows'][-2].y = 3")
    assert notebook.run("print(data['rows'][-2].y)").notes == [OLD.format("data", "data")]
    assert notebook.run("%ddp pull data\nprint(data['rows'][-2].y)").lines == ["3"]
