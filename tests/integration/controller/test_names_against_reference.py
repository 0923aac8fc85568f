"""The rules for names against a simple reference, on real ranks."""

import random

import pytest
from name_reference import RANKS, STEPS, Reference


@pytest.mark.parametrize("seed", range(3))
def test_real_ranks_agree_with_the_reference(notebook, seed):
    rng = random.Random(seed)
    models = {name: Reference() for name in "xy"}
    notebook.run("x, y = [0], [0]\n%ddp start -n 3")
    for _ in range(80):
        name, kind = rng.choice("xy"), rng.choice(STEPS)
        some = frozenset(rng.sample(RANKS, rng.choice([1, 2, 3, 3])))
        model = models[name]
        if kind == "pull" and model.ranks[0] is None:
            continue
        expected = model.step(kind, some)
        only = f"%%ddp\nif nbddp.rank() in {set(some)}:"
        result = notebook.run(
            {
                "assign": f"{name} = [{model.clock}]",
                "edit": f"{name}.append({model.clock})",
                "rank assigns": f"{only} {name} = [{model.clock}]",
                "rank edits": f"{only} {name}.append({model.clock})",
                "read": f"%%ddp\n{name};",
                "push": f"%ddp push {name}",
                "pull": f"%ddp pull {name}",
            }[kind]
        )
        notes = result.notes if kind not in ("edit", "pull") else []
        assert {"kept" if "keep theirs" in note else "replaced" for note in notes} == expected
        assert notebook.by_rank(f"globals().get('{name}')") == list(model.ranks.values())
        assert notebook.value(name) == model.kernel
