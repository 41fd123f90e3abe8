"""Recognises tracked points among a table's columns, and mends their tracks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdil.workflow.recordings.delimited import Table

_COLUMN = re.compile(r"(.+?)[ ._-]+(x|y|z|likelihood|score|confidence|conf|p)", re.IGNORECASE)
_LEAST_LIKELIHOOD = 0.1  # DeepLabCut places a hidden point anywhere, with a likelihood below this
_TRUST_KEPT = 0.7  # from row to row, in the place where a point was last seen


class Point(NamedTuple):
    """The numbers of its columns."""

    axes: list[int]
    likelihood: int | None

    @property
    def columns(self) -> list[int]:
        return self.axes if self.likelihood is None else [*self.axes, self.likelihood]


def find_points(names: Sequence[str]) -> dict[str, Point]:
    """By name, each point that has the columns x and y. It has z if all points do."""
    found: dict[str, dict[str, int]] = {}
    for column, name in enumerate(names):
        if match := _COLUMN.fullmatch(name):
            role = match[2].lower()
            found.setdefault(match[1], {})[role if role in "xyz" else "likelihood"] = column
    found = {name: roles for name, roles in found.items() if {"x", "y"} <= roles.keys()}
    axes = "xyz" if all("z" in roles for roles in found.values()) else "xy"
    return {name: Point([roles[a] for a in axes], roles.get("likelihood")) for name, roles in found.items()}


def is_tracked(table: Table) -> bool:
    """An accelerometer has x and y too, but neither likelihoods nor DeepLabCut's header."""
    points = find_points(table.names).values()
    return table.individuals is not None or all(point.likelihood is not None for point in points)


def find_animals(table: Table, columns: Sequence[int]) -> list[list[str]]:
    """Each animal's points, in one order. A point that not all animals have belongs to none."""
    parts: dict[str, dict[str, str]] = {}
    for name, point in find_points([table.names[c] for c in columns]).items():
        individual = table.individuals[columns[point.axes[0]]] if table.individuals else ""
        parts.setdefault(individual, {})[name.removeprefix(f"{individual} ")] = name
    if len(parts) > 1:
        parts.pop("single", None)  # DeepLabCut's name for what is no animal, such as an arena's corners
    shared = [part for part in next(iter(parts.values()), ()) if all(part in own for own in parts.values())]
    if not shared:  # animals of different kinds, which then count as one body
        return [[name for own in parts.values() for name in own.values()]] if parts else []
    return [[own[part] for part in shared] for own in parts.values()]


def mark_undetected(columns: np.ndarray, points: Sequence[Point], *, drop_unlikely: bool) -> None:
    """In (D,N) columns, gives a point that was not detected no coordinates and the likelihood 0."""
    for axes, likelihood in points:
        is_missing = np.isnan(columns[axes]).any(0)
        if likelihood is not None:
            # A filter may have supplied the coordinates, and no likelihood.
            is_missing |= drop_unlikely & (columns[likelihood] < _LEAST_LIKELIHOOD)
            columns[likelihood] = np.where(is_missing, 0, np.nan_to_num(columns[likelihood]).clip(0))
        columns[np.ix_(axes, is_missing)] = np.nan


def place_unseen(columns: np.ndarray, points: Sequence[Point]) -> None:
    """A point that was never detected stays in the middle of the others."""
    if unseen := [point for point in points if np.isnan(columns[point.axes[0]]).all()]:
        places = columns[[point.axes for point in points]]
        with np.errstate(invalid="ignore"):
            middle = np.nansum(places, 0) / (~np.isnan(places)).sum(0)
        for point in unseen:
            columns[point.axes] = middle


def follow_animals(columns: np.ndarray, animals: Sequence[Sequence[Point]]) -> None:
    """Undoes the tracker's swaps: in each row, an animal is the one nearest to where it was last seen."""
    from scipy.optimize import linear_sum_assignment

    places = columns[[[point.axes for point in animal] for animal in animals]].transpose(3, 0, 1, 2)
    is_seen, places = ~np.isnan(places[..., 0]), np.nan_to_num(places)  # (N,animals,points) and with axes
    last, trust, orders = np.zeros(places.shape[1:]), np.zeros(is_seen.shape[1:]), []
    for now, seen in zip(places, is_seen, strict=True):
        distances, weights = np.sqrt(np.square(last[:, None] - now).sum(3)), trust[:, None] * seen
        order = linear_sum_assignment((distances * weights).sum(2) / (weights.sum(2) + 1e-300))[1]
        np.copyto(last, now[order], where=seen[order, :, None])
        trust = np.maximum(_TRUST_KEPT * trust, seen[order])
        orders.append(order)
    own = np.array([[c for point in animal for c in point.columns] for animal in animals])
    columns[own] = np.take_along_axis(columns[own], np.transpose(orders)[:, None], 0)
