"""Putting the report's page together."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from autosched import versions
from autosched.cli.report import figures, tables
from autosched.cli.report.bandwidth import memory_bandwidth
from autosched.cli.report.markup import Markup, tag
from autosched.cli.report.roofline import roofline
from autosched.cli.report.searches import Search, searches_in
from autosched.logs import LogPath
from autosched.logs.notes import models_in

_HEAD = Markup("""<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8883; --grey: #80868f; --blue: #3a7bd5; --red: #d9480f }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 24px; overflow-wrap: anywhere } h2 { margin-top: 1.8em } h3 { margin-bottom: .4em }
a { color: var(--blue); text-decoration: none } p { margin: .5em 0 }
section { border-top: 1px solid var(--faint); margin-top: 1.5em; overflow-wrap: anywhere }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: left; padding: 3px 12px 3px 0; border-bottom: 1px solid var(--faint) }
th, td { white-space: nowrap; vertical-align: top; font-variant-numeric: tabular-nums }
.numbers :is(th, td):nth-child(n+3) { text-align: right }
.numbers td:nth-child(2) { width: 100%; max-width: 0; min-width: 14em }
.name { overflow: hidden; text-overflow: ellipsis } .name .note { font-size: 12px }
.bar { display: block; height: 1em; margin-top: .2em; background: var(--blue) }
.long { display: block; min-width: 16em; white-space: normal; overflow-wrap: anywhere }
.figures { display: flex; flex-wrap: wrap; gap: 16px } .figures > * { flex: 1 1 320px }
figure { margin: 1em 0 } figcaption, .note { color: var(--grey); font-size: 13px }
summary { cursor: pointer } details details { margin-left: 1.2em }
pre { font-size: 12px; overflow: auto; max-height: 40em; background: var(--faint); padding: 1em }
text { font-size: 12px; fill: currentColor } path, polyline { fill: none; stroke-linecap: round }
.grid { stroke: var(--faint) } .axis, .lead { stroke: var(--grey) } .lead { stroke-width: .6 }
.number { stroke: Canvas; stroke-width: 6; stroke-linejoin: round; paint-order: stroke }
.guide { stroke: var(--grey); stroke-dasharray: 5 4 }
.roof { stroke: var(--red); stroke-width: 1.5 }
.best { stroke: currentColor; stroke-width: 2 } .sizes { stroke: var(--blue); opacity: .5 }
.trial { stroke: var(--blue); stroke-width: 5; opacity: .6 }
.failed { stroke: var(--red); stroke-width: 5 } .winner { fill: var(--blue); stroke: Canvas }
</style>""")
_COUNTED = (
    "Rates count the operations that a mask lets through, and each element of an argument once. "
    "Where a mask depends on integers that were not in tune's inputs, they are upper bounds (≤), "
    "and the roofline leaves the kernel out. Finalists are a search's best trials, timed again."
)
_FEWEST_PLOTTED = 3


def render(log: LogPath, with_source: bool = True, bandwidth: float | None = None) -> str:
    """`bandwidth` serves the devices whose own is not known."""
    devices, models = searches_in(log, with_source), list(models_in(log))
    every = [each for searches in devices.values() for each in searches]
    title = f"Tuning report: {os.fspath(log)}"
    body = [tag("h1", title), tag("p", f"{_counts(every)}. Made by autosched {versions.VERSION}.")]
    body += [tag("p", _COUNTED, class_="note")] * bool(every)
    for device, searches in devices.items():
        slope = memory_bandwidth(device) or bandwidth
        body.append(tag("h2", device.label))
        body += (tables.model(launches, searches) for on, launches in models if on == device)
        body += [tag("h3", "Roofline"), roofline(searches, slope)]
        body += [tag("h3", "Winners"), tables.winners(searches, slope)]
    if every:
        body += [tag("h2", "Failures by kind"), tables.failures(every), tag("h2", "Searches")]
        body += (_section(list(sizes)) for _, sizes in groupby(every, lambda each: each.number))
    head = tag("head", _HEAD, tag("title", title))
    return "<!doctype html>\n" + tag("html", head, tag("body", *body), lang="en") + "\n"


def _counts(searches: Sequence[Search]) -> str:
    counts = Counter[str]()
    for each in searches:
        counts.update(trial=len(each.logged.trials), finalist=len(each.logged.finalists))
    listed = (f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items() if n)
    return ", ".join(listed) or "No trials"


def _section(sizes: list[Search]) -> Markup:
    first = sizes[0]
    parts = [tag("h3", f"{first.number}. {first.name} on {first.device.name}")]
    parts.append(tag("p", first.workload.signature, class_="note"))
    for each in sizes:
        kinds = Counter(status for status, _ in each.failures.elements())
        facts = [tables.best(each), _counts([each]), *(f"{n} {kind}" for kind, n in kinds.items())]
        if each.at:
            summary = tag("summary", f"At {each.at}: best {', '.join(facts)}.")
            parts.append(tag("details", summary, *_findings(each)))
        else:
            parts += [tag("p", f"Best {', '.join(facts)}."), *_findings(each)]
    return tag("section", *parts, id=f"search-{first.number}")


def _findings(search: Search) -> list[Markup]:
    parts = []
    if len(search.plotted) >= _FEWEST_PLOTTED:
        plots = figures.tuning_curve(search), figures.predicted_against_measured(search)
        parts.append(tag("div", *plots, class_="figures"))
    if winner := search.logged.winner:
        texts = {
            "Decisions": "\n".join(f"{name} = {value}" for name, value in winner.decisions.items()),
            "Steps": "\n".join(map(json.dumps, winner.steps)),
            "Schedule": search.schedule,
            "Source": search.source,
        }
        parts += (
            tag("details", tag("summary", name), tag("pre", text))
            for name, text in texts.items()
            if text
        )
    if search.problem:
        parts.append(tag("p", f"Not everything can be shown. {search.problem}", class_="note"))
    return parts
