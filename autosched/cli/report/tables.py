"""The report's tables: a model's time, the winners, and the failures."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from autosched.cli.report.markup import Markup, table, tag
from autosched.cli.report.roofline import share_of_roof
from autosched.cli.report.searches import Search
from autosched.tuning.progress import format_time

_MESSAGES_OF_A_KIND = 3


def model(launches: Mapping[str, int], searches: Sequence[Search]) -> Markup:
    """Its kernels, with the one that takes most of a run first."""
    # Of several sizes, the last is the largest.
    tuned = {x.workload.key: x for x in searches if x.workload.key in launches and x.seconds}
    times = {key: launches[key] * each.seconds for key, each in tuned.items()}
    total, rows = sum(times.values()), []
    for key in sorted(times, key=times.__getitem__, reverse=True):
        each, share = tuned[key], times[key] / total
        bar = tag("span", class_="bar", style=f"width:{times[key] / max(times.values()) * 9:.2f}em")
        cells = launches[key], best(each), format_time(times[key]), f"{share:.1%}", bar
        rows.append([each.number, _named(each), *cells])
    text = f"One run makes {sum(launches.values()):,} launches of {len(launches)} kernels. "
    text += f"The tuned ones add up to {format_time(total)}, each timed without the others. "
    if missing := len(launches) - len(tuned):
        text += f"The log has no winner for {missing}. "
    header = ["", "kernel", "launches", "each", "together", "share", ""]
    return tag(
        "div",
        tag("h3", "Where a model's time goes"),
        tag("p", text),
        table(header, rows, "numbers"),
    )


def winners(searches: Sequence[Search], bandwidth: float | None) -> Markup:
    rows: list[list[object]] = []
    for before, each in zip([None, *searches], searches, strict=False):
        bound, share = "≤ " * each.work.is_bound, share_of_roof(each, bandwidth)
        rates = [
            bound + _rounded(amount / each.seconds / unit) if each.seconds and amount else ""
            for amount, unit in ((each.work.flops, 1e12), (each.work.bytes, 1e9))
        ]
        rates.append(f"{bound}{share:.0%}" if share else "")
        is_first = before is None or before.number != each.number
        name = [each.number, _named(each)] if is_first else ["", f"at {each.at}"]
        counts = len(each.logged.trials), len(each.logged.finalists), each.failures.total()
        rows.append([*name, best(each), *rates, *counts])
    header = ["", "workload", "best", "TFLOP/s", "GB/s", "of roof", "trials", "finalists", "failed"]
    return table(header, rows, "numbers")


def failures(searches: Sequence[Search]) -> Markup:
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for search in searches:
        for (status, message), count in search.failures.items():
            kinds[status][message[:300]] += count
    if not kinds:
        return tag("p", "No trial failed.")
    total, rows = sum(len(x.logged.trials) + len(x.logged.finalists) for x in searches), []
    for status, messages in sorted(kinds.items(), key=lambda each: -each[1].total()):
        common = messages.most_common(_MESSAGES_OF_A_KIND)
        listed = tag("div", *(tag("span", f"{n} × {text}", class_="long") for text, n in common))
        rows.append([status, messages.total(), f"{messages.total() / total:.1%}", listed])
    return table(["kind", "count", "rate", "most frequent messages"], rows)


def best(search: Search) -> str:
    if search.logged.winner is None:
        return "none"
    needs = search.logged.winner.needs
    return format_time(search.seconds) + f" ({needs})" * any(needs)


def _named(search: Search) -> Markup:
    arguments = search.workload.signature.partition("(")[2].removesuffix(")")
    link = tag("a", search.name, href=f"#search-{search.number}")
    about = tag("span", arguments, class_="note", title=arguments)
    return tag("div", link, f" at {search.at} " if search.at else " ", about, class_="name")


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"
