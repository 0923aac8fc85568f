"""What surrounds a run's dashboard, as HTML: its heading, its output and its error. Pure."""

from __future__ import annotations

import base64
import time
from collections.abc import Sequence
from html import escape

from ..._monitor.aggregate import run_table
from ..._monitor.aggregate.kept_runs import KeptRun
from ..._protocol.output_messages import Display, Text

# A live copy is replaced much more often than this.
_STALE_SECONDS = 6
_EXPIRY = (
    "@keyframes nbddp-hidden{from,to{position:absolute;visibility:hidden;height:0;overflow:hidden}}"
    "@keyframes nbddp-fresh{from,to{opacity:1;filter:none}}"
    "@keyframes nbddp-shown{from,to{position:static;visibility:visible}}"
    f".nbddp-stale{{animation:nbddp-hidden {_STALE_SECONDS}s}}"
    f".nbddp-live{{opacity:0.55;filter:grayscale(1);animation:nbddp-fresh {_STALE_SECONDS}s}}"
    # What each rank is doing is no longer known.
    f".nbddp-live .nbddp-process{{position:absolute;visibility:hidden;animation:nbddp-shown {_STALE_SECONDS}s}}"
    # JupyterLab's bare words in place of the next output, a widget that it cannot reach.
    ".jp-OutputArea-child:has(.nbddp-expiring)+.jp-OutputArea-child>.lm-Panel:not(:has(*)){display:none}"
)
_WIDE = ".widget-html-content:has(>.nbddp-widget){width:100%}"
_RED = "background-color:rgba(220,60,60,0.12);"
_PRE = "margin:0;padding:0 4px;font-size:13px;line-height:17px;white-space:pre-wrap;word-break:break-all;"
_SMALL = "font-size:12px;line-height:18px;white-space:normal;"
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")


def heading(kept: KeptRun) -> str:
    return remark(run_table.heading(kept)) if kept.number else ""


def remark(words: str) -> str:
    # The last two keep MathJax from taking a user's `$` for a formula.
    classes = "nbddp-remark tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{_SMALL}opacity:0.75">{_with_code(words)}</div>'


def expiring(kept: KeptRun, markup: str) -> str:
    """A copy of a run that goes on, which says that it is old unless it is replaced in time.

    No kernel is needed for that: the line is there all along, and an animation hides it at first. Where styles are
    removed, as from an untrusted notebook, it shows at once.
    """
    words = f"Not live: this is {kept.label} as it was at {now()}. Unless the kernel has been restarted since, "
    words += f"`%ddp show {kept.number}` brings back all of it. A reloaded page cannot reconnect while a cell runs."
    box = f"{_SMALL}border-left:3px solid gray;background-color:rgba(128,128,128,0.15);padding:4px 10px;margin:4px 0"
    line = f'<div class="nbddp-stale" style="{box}">{_with_code(words)}</div>'
    return f'<div class="nbddp-expiring"><style>{_EXPIRY}</style>{line}<div class="nbddp-live">{markup}</div></div>'


def now() -> str:
    return time.strftime("%H:%M:%S %Z on %b %d")


def marked(mark: str, markup: str) -> str:
    """So that `hiding` can hide it."""
    return f'<div class="{mark}">{markup}</div>'


def hiding(mark: str, markup: str) -> str:
    """For a widget."""
    return f"<style>.{mark}{{display:none}}{_WIDE}</style>{marked('nbddp-widget', markup)}"


def superseding(mark: str) -> str:
    """Hides what is marked, except in JupyterLab, which is known to remove an output that an update has emptied."""
    return f"<style>.{mark}:not(.jp-OutputArea *){{display:none}}</style>"


def outputs(items: Sequence[Text | Display]) -> str:
    """In a box that scrolls, and starts at its end."""
    parts = [
        _pre(each.text, _RED * (each.stream == "stderr")) if isinstance(each, Text) else _rich(each) for each in items
    ]
    box = "display:flex;flex-direction:column-reverse;max-height:600px;overflow:auto"
    return f'<div class="nbddp-output" style="{box}"><div>{"".join(parts)}</div></div>' if parts else ""


def error(text: str) -> str:
    return f'<div class="nbddp-error">{_pre(text, _RED)}</div>' if text else ""


def plain(items: Sequence[Text | Display]) -> str:
    return "".join(each.text if isinstance(each, Text) else f"{each.data.get('text/plain', '')}\n" for each in items)


def needs_front_end(item: Text | Display) -> bool:
    """Whether it has a form that HTML cannot hold, such as Markdown or a Plotly figure, and no picture."""
    kinds = item.data.keys() - {"text/plain"} if isinstance(item, Display) else set()
    return bool(kinds) and kinds.isdisjoint({*_IMAGES, "text/html"})


def _rich(item: Display) -> str:
    if "text/html" in item.data:
        # The classes by which front ends style a table, and which they leave out in a widget.
        return f'<div class="jp-RenderedHTMLCommon rendered_html">{item.data["text/html"]}</div>'
    for kind in _IMAGES:
        if content := item.data.get(kind):
            content = content.encode() if kind == "image/svg+xml" and isinstance(content, str) else content
            encoded = base64.b64encode(content).decode() if isinstance(content, bytes) else str(content)
            own = item.metadata.get(kind)
            width = f' width="{escape(str(own["width"]))}"' if isinstance(own, dict) and "width" in own else ""
            return f'<div><img src="data:{kind};base64,{escape(encoded.strip())}"{width} style="max-width:100%"></div>'
    words = (item.data.get(kind) for kind in ("text/markdown", "text/latex", "text/plain"))
    advice = remark("Once the run is over, `%ddp show` draws this output.") if needs_front_end(item) else ""
    return _pre(str(next(filter(None, words), "")), "") + advice


def _pre(text: str, style: str) -> str:
    return f'<pre style="{_PRE}{style}">{escape(run_table.without_colours(text))}</pre>'


def _with_code(words: str) -> str:
    parts = escape(words).split("`")
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(parts))
