"""The winners on one device, under its limits on arithmetic and memory."""

from collections.abc import Sequence
from itertools import groupby

from autosched.cli.report.charts import Axis, Plot
from autosched.cli.report.markup import Markup, tag
from autosched.cli.report.searches import Search


def share_of_roof(search: Search, bandwidth: float | None) -> float | None:
    """The least time that the known limits allow, over the winner's."""
    work, peak = search.work, max(search.peaks.values(), default=0)
    least = max(work.flops / peak if peak else 0, work.bytes / bandwidth if bandwidth else 0)
    return least / search.seconds if least and search.seconds else None


def roofline(searches: Sequence[Search], bandwidth: float | None) -> Markup:
    shown = [x for x in searches if x.seconds and min(x.work[:2]) > 0 and not x.work.is_bound]
    if not shown:
        return tag("p", "No winner's work could be counted for a roofline.", class_="note")
    points = [(x.work.flops / x.work.bytes, x.work.flops / x.seconds) for x in shown]
    peaks: dict[float, set[str]] = {}
    for name, rate in (each for search in shown for each in search.peaks.items()):
        peaks.setdefault(rate, set()).add(name)
    intensities, rates = zip(*points, strict=True)
    knees = [rate / bandwidth for rate in peaks] if bandwidth else []
    across = [*intensities, *knees]
    x = Axis.logarithmic(
        "operations for each byte", [min(across) / 1.5, max(across) * 2], "{:,g}".format
    )
    top = max(peaks, default=x.high * (bandwidth or 0))
    y = Axis.logarithmic(
        "operations a second", [min([*rates, *peaks]) / 1.5, max(top, *rates) * 1.2], _with_prefix
    )
    plot, marks = Plot(x, y, 1020, 460), []
    for rate, names in peaks.items():
        knee = (rate / bandwidth if bandwidth else x.low, rate)
        marks.append(plot.line([knee, (x.high, rate)], "roof"))
        label = f"{', '.join(sorted(names))}: {_with_prefix(rate)}"
        marks.append(plot.label(knee, label, "end" if bandwidth else "start"))
    if bandwidth:
        ends = max(x.low, y.low / bandwidth), min(x.high, top / bandwidth)
        marks.append(plot.line([(each, each * bandwidth) for each in ends], "roof"))
        at = ends[0] ** 0.7 * ends[1] ** 0.3
        marks.append(
            plot.label((at, at * bandwidth), f"memory: {_with_prefix(bandwidth)}B/s", "end")
        )
    pairs = list(zip(points, shown, strict=True))
    for _, sizes in groupby(pairs, lambda pair: pair[1].number):
        marks.append(plot.line([point for point, _ in sizes], "sizes"))
    marks += plot.numbered([(at, each.number, f"{each.name} {each.at}") for at, each in pairs])
    caption = "Level roofs are the cost model's rates of the fastest instruction for each dtype. "
    caption += (
        "The slope is the memory's peak bandwidth."
        if bandwidth
        else "The memory's bandwidth is not known; --bandwidth gives it."
    )
    if bandwidth and searches[0].device.kind == "cpu":
        caption += " A CPU's kernels are timed with warm caches, so they may lie above it."
    return plot.figure(caption, *marks)


def _with_prefix(value: float) -> str:
    scales = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
    scale, prefix = next((each for each in scales if value >= each[0]), (1, ""))
    return f"{value / scale:.3g} {prefix}"
