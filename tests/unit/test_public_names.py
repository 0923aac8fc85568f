import nbddp

PUBLIC = {
    *("enable", "disable", "launch", "Group", "DataLoader", "checkpoint"),
    *("rank", "local_rank", "world_size", "device", "wrap", "reduce", "gather"),
    *("progress", "log", "history", "findings", "ignore", "DoctorWarning"),
    *("NbddpError", "SendError", "RankError", "RankDied", "RankTimeout"),
}


def test_the_public_names_are_these_and_all_resolve():
    assert set(nbddp.__all__) == PUBLIC
    assert all(callable(getattr(nbddp, name)) for name in PUBLIC)
    assert {name for name in dir(nbddp) if name[0] != "_" and "ipython" not in name} == PUBLIC


def test_the_errors_form_the_documented_tree():
    assert nbddp.SendError.__bases__ == nbddp.RankError.__bases__ == (nbddp.NbddpError,)
    assert nbddp.RankDied.__bases__ == nbddp.RankTimeout.__bases__ == (nbddp.RankError,)
