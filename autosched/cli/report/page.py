"""Putting the report's page together."""

import json
import os
from collections import Counter, defaultdict

from autosched import versions
from autosched.cli.report import figures
from autosched.cli.report.markup import Markup, table, tag
from autosched.cli.report.searches import Search, searches_in
from autosched.logs import Device, LogPath
from autosched.tuning.progress import format_time

_HEAD = Markup("""<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8883; --grey: #80868f; --blue: #3a7bd5; --red: #d9480f }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em } h3 { font: 600 14px ui-monospace, monospace; overflow-wrap: anywhere }
section { border-top: 1px solid var(--faint); margin-top: 1.5em; overflow-wrap: anywhere }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: left; padding: 3px 10px 3px 0; border-bottom: 1px solid var(--faint) }
td { white-space: nowrap; vertical-align: top }
.long { display: block; min-width: 16em; white-space: normal; overflow-wrap: anywhere }
.figures { display: flex; flex-wrap: wrap; gap: 16px } .figures > * { flex: 1 1 320px }
figure { margin: 0 0 1em } figcaption, .note { color: var(--grey); font-size: 13px }
summary { cursor: pointer }
pre { font-size: 12px; overflow: auto; max-height: 40em; background: var(--faint); padding: 1em }
text { font-size: 12px; fill: currentColor } path, polyline { fill: none; stroke-linecap: round }
.grid { stroke: var(--faint) } .axis { stroke: var(--grey) }
.guide { stroke: var(--grey); stroke-dasharray: 5 4 }
.best { stroke: currentColor; stroke-width: 2 }
.trial { stroke: var(--blue); stroke-width: 4; opacity: .6 }
.failed { stroke: var(--red); stroke-width: 5 } .winner { stroke: var(--blue); stroke-width: 9 }
</style>""")
_MESSAGES_OF_A_KIND = 3
_COUNTED = (
    "Rates count each argument's bytes once, and the operations of the loops as they are written, "
    "including those that a mask lets the kernel skip."
)

_Numbered = list[tuple[int, Search]]


def render(log: LogPath, with_source: bool = True) -> str:
    numbered = list(enumerate(searches_in(log, with_source), 1))
    devices: dict[Device, _Numbered] = defaultdict(list)
    for number, search in numbered:
        devices[search.device].append((number, search))
    title = f"Tuning report: {os.fspath(log)}"
    trials = sum(len(search.latencies) for _, search in numbered)
    body = [tag("h1", title), tag("p", f"{trials:,} trials. Made by autosched {versions.VERSION}.")]
    if numbered:
        body += [tag("h2", "Winners"), _winners(numbered), tag("p", _COUNTED, class_="note")]
        body += [tag("h2", "Roofline"), *map(figures.roofline, devices.values())]
        body += [tag("h2", "Failures by kind"), _failures(numbered)]
        body += [tag("h2", "Searches"), *(_section(*each) for each in numbered)]
    head = tag("head", _HEAD, tag("title", title))
    return "<!doctype html>\n" + tag("html", head, tag("body", *body), lang="en") + "\n"


def _winners(numbered: _Numbered) -> Markup:
    rows: list[list[object]] = []
    for number, search in numbered:
        seconds = search.winner.latency if search.winner else None
        rates = [
            f"{amount / seconds / unit:,.4g}" if seconds and amount else ""
            for amount, unit in ((search.flops, 1e12), (search.bytes, 1e9))
        ]
        link = tag("a", _name(search), href=f"#search-{number}", class_="long")
        counts = len(search.latencies), search.failures.total()
        rows.append([number, link, search.device.name, _best(search), *rates, *counts])
    header = ["", "workload", "device", "best", "TFLOP/s", "GB/s", "trials", "failed"]
    return table(header, rows)


def _failures(numbered: _Numbered) -> Markup:
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for _, search in numbered:
        for (status, message), count in search.failures.items():
            kinds[status][message[:300]] += count
    if not kinds:
        return tag("p", "No trial failed.")
    total, rows = sum(len(search.latencies) for _, search in numbered), []
    for status, messages in sorted(kinds.items(), key=lambda each: -each[1].total()):
        common = messages.most_common(_MESSAGES_OF_A_KIND)
        listed = tag("div", *(tag("span", f"{n} × {text}", class_="long") for text, n in common))
        share = f"{messages.total() / total:.1%}"
        rows.append([status, messages.total(), share, listed])
    return table(["kind", "trials", "rate", "most frequent messages"], rows)


def _section(number: int, search: Search) -> Markup:
    kinds = Counter(status for status, _ in search.failures.elements())
    facts = [f"{search.device.name}, {search.device.cores} cores: best {_best(search)}"]
    facts += [f"{len(search.latencies)} trials", *(f"{n} {kind}" for kind, n in kinds.items())]
    plots = figures.tuning_curve(search), figures.predicted_against_measured(search)
    parts = [tag("p", ", ".join(facts), "."), tag("div", *plots, class_="figures")]
    if winner := search.winner:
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
    return tag("section", tag("h3", f"{number}. {_name(search)}"), *parts, id=f"search-{number}")


def _name(search: Search) -> str:
    sizes = ", ".join(f"{name}={value}" for name, value in search.sizes.items())
    return f"{search.name} at {sizes}" if sizes else search.name


def _best(search: Search) -> str:
    if search.winner is None:
        return "none"
    needs = search.winner.needs
    return format_time(search.winner.latency or 0) + f" ({needs})" * any(needs)
