"""A log's curves as lists of (step, value), in the order of its rows."""

from trainbus_report import _reading


def read_curves(place):
    curves = _reading.read_curves(place)
    return {name: list(zip(*curve, strict=True)) for name, curve in curves.items()}


def as_columns(points):
    return {
        name: _reading.Curve(*map(list, zip(*each, strict=True))) for name, each in points.items()
    }
