"""The plots of one search."""

from scipy import stats

from autosched.cli.report.charts import Axis, Plot, Point
from autosched.cli.report.markup import Markup, tag
from autosched.cli.report.searches import Search
from autosched.tuning.progress import format_time


def tuning_curve(search: Search) -> Markup:
    numbered = [(number, each.latency) for number, each in enumerate(search.plotted, 1)]
    noun = "trial" if search.logged.trials else "finalist"
    timed = [(float(number), seconds) for number, seconds in numbered if seconds]
    if not timed:
        return tag("p", "No trial was correct.", class_="note")
    steps: list[Point] = [timed[0]]
    for number, seconds in timed:
        if seconds < steps[-1][1]:
            steps += [(number, steps[-1][1]), (number, seconds)]
    times = Axis.logarithmic("time", (seconds for _, seconds in timed), format_time)
    plot = Plot(Axis.counting(noun, len(numbered)), times)
    return plot.figure(
        f"Each {noun}, and the best so far. Failures are red, along the top.",
        plot.dots(timed, "trial"),
        plot.dots([(number, times.high) for number, seconds in numbered if not seconds], "failed"),
        plot.line([*steps, (len(numbered), steps[-1][1])], "best"),
    )


def predicted_against_measured(search: Search) -> Markup:
    if not search.guesses:
        return tag("p", "These trials have no predictions, and none can be made.", class_="note")
    predicted, measured = zip(*search.guesses, strict=True)
    axis = Axis.logarithmic("measured", predicted + measured, format_time)
    plot = Plot(axis, axis._replace(label="predicted"))
    caption = f"Predicted by {search.guessed_by}."
    if len(set(predicted)) > 2 and len(set(measured)) > 2:
        agreement = stats.spearmanr(predicted, measured).statistic
        caption += f" Rank correlation {agreement:.2f} over {len(measured)} kernels."
    return plot.figure(
        caption,
        plot.line([(axis.low, axis.low), (axis.high, axis.high)], "guide"),
        plot.dots(list(zip(measured, predicted, strict=True)), "trial"),
    )
