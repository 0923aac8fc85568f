"""Annotations that are text mean in a rank what they mean in the kernel."""


def test_postponed_annotations_follow_the_kernel(notebook):
    notebook.run("flags = get_ipython().compile.flags")
    notebook.run("from __future__ import annotations\nimport typing\nSize = int\ndef sent(n: list[Size]): pass")
    notebook.run("%%ddp -n 1\ndef own(n: Later): pass")
    notebook.run("get_ipython().compile.flags = flags")
    hints = notebook.by_rank("(str(typing.get_type_hints(sent)), own.__annotations__)")
    assert hints == [("{'n': list[int]}", {"n": "Later"})]
