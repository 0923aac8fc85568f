"""What a %%ddp cell sees: the seven rules, in a real kernel."""

import pytest

REPLACED = "The kernel's `{}` replaced the one that the ranks had assigned or changed."
KEPT = "`{0}` changed in the kernel and also in the ranks; the ranks keep theirs. `%ddp push {0}` replaces it."
LOCK = "__import__('threading').Lock()"


def test_editing_a_class_reaches_running_ranks(notebook):
    notebook.run("class Greeter:\n    word = 'old'")
    notebook.run("%%ddp -n 2\nprint(Greeter.word)")
    notebook.run("class Greeter:\n    word = 'new'")
    assert notebook.run("%%ddp\nprint(Greeter.word)").lines == ["new", "[rank 1] new"]
    notebook.run("%%ddp\ngreeter = Greeter()")
    notebook.run("Greeter.word = 'patched'")
    assert notebook.by_rank("greeter.word") == ["patched"] * 2


def test_a_class_that_both_sides_changed_is_kept_until_it_is_pushed(notebook):
    notebook.run("class Counter:\n    count = 0")
    notebook.run("%%ddp -n 2\nCounter.count += 5")
    notebook.run("Counter.count += 1")
    assert notebook.run("%%ddp\nassert Counter.count == 5").notes == [KEPT.format("Counter")]
    assert notebook.run("%ddp push Counter").notes == [REPLACED.format("Counter")]
    assert notebook.by_rank("Counter.count") == [1, 1]


def test_every_way_of_reading_a_name_sends_it(notebook):
    notebook.run("a, b, c, d, e, f, g, h, i, j, k = range(11)")
    result = notebook.run("""
        %%ddp -n 1
        from math import *
        def outer():
            def inner(): return b
            return inner()
        class Holder:
            value = c
        d += 1
        del e
        if a: f = -1
        print([a + n for n in range(1)], outer(), Holder.value, d, f, f"{g}", (lambda: h)(), floor(1.5))
        !echo {i} $j
        %time last = k
    """)
    assert result.lines[:2] == ["[0] 1 2 4 5 6 7 1", "8 9"]
    assert notebook.by_rank("last") == [10]
    assert "NameError" in notebook.fail("%%ddp\ne").traceback


def test_what_is_unused_or_assigned_first_never_gets_in_the_way(notebook):
    notebook.run(f"unused = x = item = model = late = {LOCK}\ndef use(): return model")
    result = notebook.run("""
        %%ddp -n 1
        def never_called(): return unused
        def call_later(): return late
        x, model, late = 1, 2, 3
        for item in range(2): print(x, item, use(), call_later(), [unused for unused in "u"])
    """)
    assert result.lines[-1] == "1 1 2 3 ['u']" and not result.stderr


def test_the_latest_assignment_wins(notebook):
    notebook.run("x = 'kernel'")
    notebook.run("%%ddp -n 2\nx = 'ranks'")
    assert notebook.by_rank("x") == ["ranks"] * 2
    notebook.run("x = 'again'")
    result = notebook.run("%%ddp\nprint(x)")
    assert (result.lines[0], result.notes) == ("again", [REPLACED.format("x")])
    notebook.run("x = 'quiet'")
    assert notebook.run("%%ddp\nx;").notes == []


def test_assigning_the_same_number_again_counts_on_both_sides(notebook):
    notebook.run("step = 0")
    notebook.run("%%ddp -n 2\nstep += 5")
    notebook.run("if False:\n    step = 0")
    assert notebook.by_rank("step") == [5, 5]
    assert notebook.run("if True:\n    step = 0").displays == []
    assert notebook.by_rank("step") == [0, 0]
    notebook.run("step = 9")
    notebook.run("%%ddp\nstep = 0")
    assert notebook.by_rank("step") == [0, 0]


def test_a_name_that_one_rank_assigned_comes_from_the_kernel_on_the_others(notebook):
    notebook.run("x = 'kernel'")
    notebook.run("%%ddp -n 2 --ranks 1\nx = 'own'")
    assert notebook.by_rank("x") == ["kernel", "own"]


def test_pulling_and_rebinding_to_the_same_object_undo_no_training(notebook):
    notebook.run("model = torch.nn.Linear(1, 1)")
    notebook.run("%%ddp -n 2 -o model\nmodel = nbddp.wrap(model)")
    notebook.run("%%ddp\ntorch.nn.init.constant_(model.module.bias, 7);")
    notebook.run("model = model.cpu()")
    result = notebook.run("%%ddp\nprint(model.module.bias.item())")
    assert (result.lines[0], result.notes) == ("7.0", [])
    notebook.run("del model")
    assert notebook.by_rank("model.module.bias.item()") == [7, 7]


def test_a_change_in_place_is_followed_unless_the_ranks_changed_theirs(notebook):
    notebook.run("config = {'lr': 0.1}\ntable = np.zeros(2**18)")
    notebook.run("%%ddp -n 2\nconfig, table;")
    notebook.run("config['lr'] = 0.01\ntable[-1] = 1")
    assert notebook.by_rank("(config, int(table[-1]))") == [({"lr": 0.01}, 1)] * 2
    notebook.run("%%ddp\nconfig['lr'] = 0.02\nconfig['seen'] = True\ntable[0] = 5")
    notebook.run("config['lr'] = 0.5\ntable[-1] = 2")
    result = notebook.run("%%ddp\nprint(config['lr'], table[-1])")
    assert (result.lines[0], result.notes) == ("0.02 1.0", [KEPT.format("config"), KEPT.format("table")])
    assert notebook.run("%%ddp\nconfig;").notes == []
    notebook.run("%ddp push config")
    assert notebook.by_rank("config") == [{"lr": 0.5}] * 2
    assert notebook.run("%%ddp -i table\nprint(table[0])").lines[0] == "0.0"


def test_a_name_deleted_in_the_kernel_goes_from_the_ranks(notebook):
    notebook.run("x = [1]")
    notebook.run("%%ddp -n 1\nx;")
    notebook.run("del x")
    assert "NameError" in notebook.fail("%%ddp\nx").traceback


def test_unchanged_values_are_not_sent_and_unread_ones_not_compared(notebook):
    notebook.run("""
        class Probe:
            def __init__(self, path): self.path = path
            def __getstate__(self):
                print("pickled", self.path)
                return vars(self)
        one, other = Probe("one"), Probe("other")
    """)
    notebook.run("%%ddp -n 1\nkept, _ = one, other")
    assert notebook.run("%%ddp\nprint(one is kept)").lines == ["True"]
    notebook.run("pass")
    assert notebook.run("%%ddp\nprint(one is kept)").lines == ["pickled one", "True"]


def test_a_magic_called_from_a_loop_sees_each_change(notebook):
    result = notebook.run("""
        values = []
        for n in range(2):
            values.append(n)
            get_ipython().run_cell_magic("ddp", "-n 1", "print(values)")
    """)
    assert result.lines == ["[0]", "[0, 1]"]


UPDATES_MODEL = "optimizer.param_groups[0]['params'][0] is next(model.parameters())"


@pytest.mark.parametrize("first", ["model", "optimizer", "model, optimizer", "optimizer, model"])
def test_an_optimizer_updates_its_model_whichever_goes_first(notebook, first):
    notebook.run("model = torch.nn.Linear(600, 600)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)")
    notebook.run(f"%%ddp -n 2\n{first};")
    assert notebook.by_rank(UPDATES_MODEL) == [True, True]
    notebook.run("optimizer = torch.optim.Adam(model.parameters())")
    assert notebook.by_rank(UPDATES_MODEL) == [True, True]
    notebook.run("torch.nn.init.zeros_(model.weight)")
    assert notebook.by_rank("optimizer.param_groups[0]['params'][0].sum().item()") == [0, 0]
    assert notebook.by_rank(UPDATES_MODEL) == [True, True]


def test_an_optimizer_made_for_a_pulled_model_updates_the_ranks_model(notebook):
    notebook.run("%%ddp -n 2 -o model\nmodel = nbddp.wrap(torch.nn.Linear(2, 2))")
    notebook.run("optimizer = torch.optim.SGD(model.parameters(), 0.1)")
    assert notebook.by_rank(UPDATES_MODEL) == [True, True]


def test_pushing_a_model_replaces_weights_that_its_optimizer_holds_too(notebook):
    notebook.run("model = torch.nn.Linear(1, 1)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)")
    notebook.run("%%ddp -n 1\noptimizer, torch.nn.init.constant_(model.weight, 7);")
    notebook.run("%ddp push optimizer")
    assert notebook.by_rank(f"({UPDATES_MODEL}, model.weight.item())") == [(True, 7)]
    notebook.run("%ddp push model")
    assert notebook.by_rank("model.weight.item()") == [notebook.value("model.weight.item()")]
    assert notebook.by_rank(UPDATES_MODEL) == [True]
    notebook.run("%%ddp\nmodel.weight.sum().backward(); optimizer.step()")
    notebook.run("%ddp push model")
    assert notebook.run(f"%%ddp\nassert {UPDATES_MODEL}").notes == []


def test_a_change_in_place_reaches_the_objects_that_the_ranks_have_built_on(notebook):
    notebook.run("""
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        config = {"layers": [1], "gone": 0}
        config["self"] = config
    """)
    notebook.run("""
        %%ddp -n 2
        wrapped, optimizer = nbddp.wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        held = [config, config["layers"]]
    """)
    notebook.run("model(torch.rand(4, 2)); model.eval(); model[1].bias.data += 3")
    notebook.run("config['layers'].append(2); del config['gone']")
    assert notebook.run("%%ddp\nmodel, config;").notes == []
    checks = f"(wrapped.module is model, {UPDATES_MODEL}, wrapped.module[1].training, model[1].bias.tolist())"
    assert notebook.by_rank(checks) == [(True, True, False, [3, 3])] * 2
    assert notebook.by_rank("(held[0] is config is config['self'], held[1], 'gone' in config)")[0] == (
        True,
        [1, 2],
        False,
    )
    notebook.run("%%ddp\nwrapped(torch.rand(4, 2)).square().sum().backward(); optimizer.step()")
    one, other = notebook.by_rank("model[1].bias.tolist()")
    assert one == other != [3, 3]


def test_a_change_in_place_is_undone_if_its_send_fails(notebook):
    notebook.run("class Bad:\n    def __reduce__(self): return int, ('x',)\nlayer = torch.nn.Linear(1, 1)")
    before = notebook.by_rank("(layer.weight.item(), layer.training)")
    notebook.run("layer.eval().weight.data += 1\nlayer.bad = Bad()")
    notebook.fail("%%ddp\nlayer")
    assert notebook.by_rank("(eval('layer').weight.item(), eval('layer').training)") == before
    notebook.run("del layer.bad")
    assert notebook.by_rank("layer.training") == [False, False]


def test_an_optimizer_that_is_cut_off_from_its_model_is_reported(notebook):
    notebook.run("model = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)")
    cell = "%%ddp -n 2 -o model\nmodel = nbddp.wrap(model)\noptimizer.step()"
    assert notebook.run(cell).notes == []
    notebook.run("%ddp restart")
    (note,) = notebook.run(cell).notes
    assert note.startswith("`optimizer` holds weights of another copy of `model`")


def test_a_scheduler_from_the_kernel_works_without_warnings(notebook):
    notebook.run("optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)")
    notebook.run("scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)")
    result = notebook.run("%%ddp -n 1\noptimizer.step(); scheduler.step()\nprint(optimizer.param_groups[0]['lr'])")
    assert (result.lines, result.stderr) == (["0.5"], "")


def test_containers_keep_their_identity_across_sends(notebook):
    notebook.run("inner = [1]\nouter = {'inner': inner, 'config': {'lr': 1}}")
    notebook.run("%%ddp -n 1\nouter;")
    notebook.run("config = outer['config']")
    assert notebook.by_rank("(inner is outer['inner'], config is outer['config'])") == [(True, True)]
    notebook.run("inner.append(2)\nlater = [inner]")
    assert notebook.by_rank("later") == [[[1, 2]]]
    assert notebook.by_rank("later[0] is inner is outer['inner']") == [True]


def test_an_object_that_the_ranks_have_let_go_of_is_sent_whole(notebook):
    notebook.run("weights = torch.ones(2)")
    notebook.run("%%ddp -n 2\nweights = weights + 1")
    notebook.run("pair = [weights]")
    assert notebook.by_rank("(pair[0].tolist(), weights.tolist())") == [([1, 1], [2, 2])] * 2


def test_del_frees_a_sent_model_at_once_on_both_sides(notebook):
    check = """
        import weakref
        watched = weakref.ref(model.weight)
        del model, optimizer
        print(watched())
    """
    notebook.run("model = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)")
    notebook.run("__import__('gc').collect();")  # The first optimizer of a process is part of a cycle.
    assert notebook.run("\n        %%ddp -n 1" + check).lines == ["None"]
    assert notebook.run(check).lines == ["None"]


def test_functions_use_the_ranks_namespace(notebook):
    notebook.run("count = 0\ndef bump():\n    global count\n    count += STEP\nSTEP = 1")
    notebook.run("%%ddp -n 2\nSTEP = nbddp.rank() + 10\nbump(); bump()")
    assert (notebook.by_rank("count"), notebook.value("count")) == ([20, 22], 0)


def test_globals_are_followed_through_values_that_the_ranks_made(notebook):
    notebook.run("class Scaler:\n    def __call__(self): return SCALE\nSCALE, RATE, hooks = 1, 1, []")
    notebook.run("%%ddp -n 1\nscaler = Scaler()\ndef rate(): return RATE\nhooks.append(lambda: SHIFT)")
    notebook.run("SCALE, RATE, SHIFT = 2, 3, 4")
    assert [notebook.by_rank(call) for call in ("scaler()", "rate()", "hooks[0]()")] == [[2], [3], [4]]


def test_a_name_that_cannot_be_seen_in_the_code_gets_a_hint(notebook):
    notebook.run("hidden = 1")
    assert "`%%ddp -i hidden`" in notebook.fail("%%ddp -n 1\neval('hidden')").traceback
    assert notebook.run("%%ddp -i hidden\nprint(eval('hidden'))").lines == ["1"]


def test_pulling_unwraps_models_wherever_they_are(notebook):
    notebook.run("""
        %%ddp -n 2 -o model,parts
        model = torch.compile(nbddp.wrap(torch.nn.Linear(1, 1)), backend="eager")
        parts = {"model": model, "inner": nbddp.wrap(torch.compile(torch.nn.Linear(1, 1), backend="eager"))}
        assert nbddp.wrap(model) is model
    """)
    assert notebook.value("type(model) is type(parts['inner']) is torch.nn.Linear and parts['model'] is model")


@pytest.mark.parametrize(
    "shard",
    [
        "fsdp.fully_shard(model[0]); fsdp.fully_shard(model)",
        "model = fsdp.FullyShardedDataParallel(model, device_id=nbddp.device(),"
        " auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear]))",
    ],
    ids=["fully_shard", "wrapper"],
)
def test_pulling_gathers_a_sharded_model(notebook, shard):
    notebook.run("model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))")
    notebook.run(f"""
        %%ddp -n 2 -o model
        from torch.distributed import fsdp
        {shard}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    """)
    assert notebook.value("[type(m).__name__ for m in model.modules()]") == ["Sequential", "Linear", "Tanh", "Linear"]
    assert notebook.value("[(type(p).__name__, p.numel()) for p in model.parameters()]") == [
        ("Parameter", n) for n in (24, 6, 6, 1)
    ]
    assert notebook.by_rank("model(torch.ones(4)).item()") == [notebook.value("model(torch.ones(4)).item()")] * 2


def test_a_cuda_device_becomes_the_ranks_own_and_a_fixed_one_draws_a_warning(notebook):
    notebook.run("device, config = torch.device('cuda:0'), {'device': 'cuda:0'}")
    result = notebook.run("%%ddp -n 2\nprint(device == nbddp.device())\nconfig;")
    assert result.lines == ["True", "[rank 1] True"]
    (note,) = result.notes
    assert note.startswith('`config` has "cuda:0"') and "nbddp.device()" in note
