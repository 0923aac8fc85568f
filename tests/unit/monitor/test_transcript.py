"""What is kept of a run's output."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbddp._ipython.dashboard import run_html
from nbddp._monitor.aggregate import transcript
from nbddp._monitor.aggregate.run_table import without_colours
from nbddp._protocol.output_messages import Clear, Display, Text


def out(text):
    return Text("stdout", text)


def shown(words, display_id=None, update=False):
    return Display({"text/plain": words}, {}, display_id, update)


def kept(*items):
    found = transcript.Transcript()
    for item in items:
        found.add(item)
    return found


def test_order_updates_and_clearing_are_as_in_a_front_end():
    items = [out("a"), out("b\n"), shown("old", "x"), Text("stderr", "c"), shown("new", "x", True)]
    expected = [out("ab\n"), shown("new", "x"), Text("stderr", "c")]
    assert kept(*items, shown("unknown", "y", True)).items() == expected
    assert kept(*items, Clear(wait=True)).items() == expected
    assert kept(*items, Clear(wait=True), out("d"), shown("gone", "x", True)).items() == [out("d")]
    assert kept(*items, Clear(wait=False)).items() == []


@given(st.integers(1, 300))
def test_redrawn_bars_leave_their_last_state_however_they_arrive(length):
    erase = "\r\x1b[2K\x1b[1A\x1b[2K"
    text = "".join(f"{erase * bool(n)}{'epoch ' * 40}{n}\ntrain {n}\nvalid 0\r" + f"valid {n}" for n in range(40))
    (item,) = kept(*(out(text[at : at + length]) for at in range(0, len(text), length))).items()
    assert without_colours(item.text) == "".join(f"{'epoch ' * 40}{n}\n" for n in range(40)) + "train 39\nvalid 39"


def test_a_flood_keeps_its_start_its_end_and_its_figures_and_counts_the_rest():
    lines = [f"line {n}\n" for n in range(300_000)]
    floods = [out("".join(lines[at : at + 1000])) for at in range(0, len(lines), 1000)]
    found = kept(*floods[:150], shown("figure"), *floods[150:])
    start, note, figure, end = found.items()
    dropped = int(re.search(r"([\d,]+) lines", note.text)[1].replace(",", ""))
    count = start.text.count("\n")
    assert (start.text, end.text) == ("".join(lines[:count]), "".join(lines[count + dropped :]))
    assert count > 5000 and figure == shown("figure") and found.nbytes < 1.01 * transcript.MOST_CHARACTERS
    (tail,), is_all = found.tail(10_000, 4)
    assert 10_000 <= len(tail.text) < 20_000 and tail.text.endswith(lines[-1]) and not is_all


def test_the_oldest_displays_go_and_the_text_stays():
    found = kept(out("start\n"), *(shown(f"{n:02}" * 2**19, str(n)) for n in range(20)), shown("late", "0", True))
    start, note, *figures = found.items()
    assert start == out("start\n") and "5 displays" in note.text
    assert [each.display_id for each in figures] == list(map(str, range(5, 20)))


def test_streams_that_take_turns_become_one_where_they_would_be_too_many_messages():
    found = kept(*(Text(stream, "x") for stream in ["stdout", "stderr"] * 50))
    assert len(found.items()) == 100 and found.items(most=99) == [out("x" * 100)]


@pytest.mark.parametrize("item", [out("<b>\x1b[31m"), shown("<b>"), Display({"text/markdown": "<b>"}, {})])
def test_text_stays_text(item):
    assert "&lt;b&gt;</pre>" in run_html.outputs([item])
