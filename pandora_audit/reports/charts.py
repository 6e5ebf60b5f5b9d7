"""The geometry of the report's charts. The template draws them as inline SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pandora_audit.gates.wording import round_percent
from pandora_audit.reports.schema import Findings, Histogram

LEFT, RIGHT, TOP, BOTTOM = 52, 340, 10, 210


@dataclass(frozen=True)
class Series:
    label: str
    area: str
    line: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]
    chance: bool = False


def charts(target: Findings) -> list[Chart]:
    found = []
    best = dict.fromkeys(worst[0] for weights in (True, False) if (worst := target.worst("tpr", weights=weights)))
    if best:
        name = next(iter(best))
        found += [_roc(target, list(best)), _bars(f"Scores under {name}", "Score", target.attacks[name].histogram)]
    extraction = target.worst_extraction
    if extraction and any(extraction.histogram.members + extraction.histogram.holdout):
        found.append(
            _bars(
                "Chance of drawing the true suffix", "log10 of the probability, where above zero", extraction.histogram
            )
        )
    return found


def _roc(target: Findings, names: list[str]) -> Chart:
    lowest = math.floor(math.log10(target.attacks[names[0]].curve.fpr[0]) + 1e-9)

    def place(rate: float) -> float:
        return 1 - math.log10(max(rate, 10**lowest)) / lowest

    def points(fprs: list[float], tprs: list[float]) -> list[tuple[float, float]]:
        return [(place(fpr), place(tpr)) for fpr, tpr in zip(fprs, tprs, strict=True)]

    series = []
    for name in names:
        curve = target.attacks[name].curve
        band = points(curve.fpr, curve.high) + points(curve.fpr, curve.low)[::-1]
        series.append(
            Series(f"{name} ({target.attacks[name].access})", _path(band), _path(points(curve.fpr, curve.tpr)))
        )
    ticks = [(place(10**power), round_percent(10**power)) for power in range(lowest, 1)]
    title = "ROC of the strongest attacks, with 95% bands"
    return Chart(title, "Others wrongly flagged", "Members found", _across(ticks), _up(ticks), series, chance=True)


def _bars(title: str, x_label: str, histogram: Histogram) -> Chart:
    tallest, bins = max(histogram.members + histogram.holdout), len(histogram.members)
    series = []
    for label, shares in (("members", histogram.members), ("holdout", histogram.holdout)):
        steps = [((place + side) / bins, share / tallest) for place, share in enumerate(shares) for side in (0, 1)]
        outline = _path([(0, 0), *steps, (1, 0)])
        series.append(Series(label, outline, outline))
    x_ticks = [(place / bins, f"{histogram.edges[place]:.3g}") for place in range(0, bins + 1, bins // 3)]
    y_ticks = [(part, f"{100 * part * tallest:.3g}%") for part in (0, 0.5, 1)]
    return Chart(title, x_label, "Share of records", _across(x_ticks), _up(y_ticks), series)


def _across(ticks: list[tuple[float, str]]) -> list[tuple[float, str]]:
    return [(round(LEFT + (RIGHT - LEFT) * part, 1), label) for part, label in ticks]


def _up(ticks: list[tuple[float, str]]) -> list[tuple[float, str]]:
    return [(round(BOTTOM - (BOTTOM - TOP) * part, 1), label) for part, label in ticks]


def _path(points: Iterable[tuple[float, float]]) -> str:
    """From shares of the plot's width and height."""
    return " ".join(f"{LEFT + (RIGHT - LEFT) * x:.1f},{BOTTOM - (BOTTOM - TOP) * y:.1f}" for x, y in points)
