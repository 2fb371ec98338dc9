"""Fits the logarithms of the constants, so that estimates match times and rank candidates rightly.

The loss has four parts: each estimate's error; its error beside those of its problem's other
candidates, which is what decides a choice; the time that a slightly noisy choice would lose; and
the distance from the starting constants. The first two grow only linearly for outliers.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import records
from scipy.optimize import minimize
from tracing import Estimates

from tilewright.errors import ArgumentError
from tilewright.plan.costs import Costs

_ERROR_WEIGHT, _RELATIVE_WEIGHT, _RANKING_WEIGHT, _DISTANCE_WEIGHT = 0.7, 1.0, 0.7, 0.1
_OUTLIER = 0.1  # in the logarithm of a time
_CHOICE_NOISE = 0.1
_FURTHEST = np.log(8)
_CLOCK_DOUBT = np.log(1.5)
_FOLDS = 4


def _bounds(name: str, start: float) -> tuple[float, float]:
    """Of a constant's move. A share stays at most 1, and a slowdown at least 1."""
    low = -np.log(start) if name.endswith("slowdown") and start >= 1 else -np.inf
    high = -np.log(start) if name.endswith("_share") and start > 0 else np.inf
    return max(low, -_FURTHEST), min(high, _FURTHEST)


class Fit:
    """Arrays have an element for each measured candidate."""

    def __init__(self, files: Sequence[Path], start: Costs | None) -> None:
        read = [records.read(file) for file in files]
        if any(host.suite for host, _ in read):
            raise ArgumentError("a suite's layers are for reports, and are not fitted to")
        self.hosts = [host for host, _ in read]
        self.estimates = Estimates(start or self.hosts[0].capabilities().costs)
        self.layers, self.entries, rows = [], [], []
        for machine, (host, measured) in enumerate(read):
            for layer, times in measured.items():
                exist = self.estimates.add(host, layer, [entry["labels"] for entry in times])
                kept = [entry for entry, exists in zip(times, exist, strict=True) if exists]
                rows += [(machine, len(self.layers), entry["us"]) for entry in kept]
                self.entries += kept
                self.layers += [layer] * bool(kept)
        if not rows:
            raise ArgumentError("there are no times to fit to")
        self.estimates.finish()
        self.machine, self.problem, microseconds = map(np.array, zip(*rows, strict=True))
        self.firsts = np.flatnonzero(np.diff(self.problem, prepend=-1))
        self.times = np.log(microseconds)
        self.losses = self.times - self._each(np.minimum, self.times)

    def _each(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Combined over each candidate's problem."""
        return combine.reduceat(values, self.firsts)[self.problem]

    def _loss(
        self, moves: np.ndarray, taken: np.ndarray, stiffness: float
    ) -> tuple[float, np.ndarray]:
        """The last `moves` are the clock rate of each file's run: a CPU does not always tell its
        own, and a shared one's speed differs from run to run."""
        count = len(self.estimates.names)
        constants = self.estimates.start * np.exp(moves[:count])
        estimates = self.estimates.at(constants)
        errors = np.log(estimates) + moves[count:][self.machine] - self.times
        weights = np.exp(-self.losses)  # hopeless candidates matter less
        weights /= self._each(np.add, weights)

        def robust(x: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
            rounded, own = np.hypot(x, _OUTLIER), weight * weights * taken
            return own @ rounded, own * x / rounded

        absolute, slopes = robust(errors, _ERROR_WEIGHT)
        relative, more = robust(errors - self._each(np.add, weights * errors), _RELATIVE_WEIGHT)
        slopes += more - weights * self._each(np.add, more)
        odds = (self._each(np.minimum, estimates) / estimates) ** (1 / _CHOICE_NOISE)
        odds *= taken / self._each(np.add, odds)
        regrets = self.losses - self._each(np.add, odds * self.losses)
        slopes -= _RANKING_WEIGHT * odds * regrets / _CHOICE_NOISE
        ranking = _RANKING_WEIGHT * odds @ self.losses
        by_constants = self.estimates.gradient(slopes / estimates) * constants
        gradient = np.concatenate([by_constants, np.bincount(self.machine, slopes)])
        pull = stiffness * _DISTANCE_WEIGHT * moves
        return absolute + relative + ranking + pull @ moves, gradient + 2 * pull

    def constants(self, taken: np.ndarray, stiffness: float, only: str = "") -> np.ndarray:
        """Fitted to the candidates that are `taken`. `only` is a pattern of free constants."""
        start = self.estimates.start
        bounds = [
            _bounds(name, x) if re.search(only, f"{section}.{name}") else (0, 0)
            for (section, name), x in zip(self.estimates.names, start, strict=True)
        ]
        bounds += [(-_CLOCK_DOUBT, _CLOCK_DOUBT) if x.is_cpu else (0, 0) for x in self.hosts]
        best = minimize(
            self._loss,
            np.zeros(len(bounds)),
            (taken, stiffness),
            "L-BFGS-B",
            jac=True,
            bounds=bounds,
            options={"maxiter": 200},
        )
        return start * np.exp(best.x[: len(start)])

    def held_out(self, stiffness: float, only: str = "") -> np.ndarray:
        """Each candidate's estimate, by constants that were fitted without its problem."""
        estimates = np.empty(len(self.times))
        for fold in range(_FOLDS):
            out = self.problem % _FOLDS == fold
            estimates[out] = self.estimates.at(self.constants(~out, stiffness, only))[out]
        return estimates

    def chosen(self, estimates: np.ndarray) -> np.ndarray:
        """The position of each problem's cheapest candidate."""
        return np.lexsort((estimates, self.problem))[self.firsts]

    def summary(self, estimates: np.ndarray) -> str:
        chosen, parts = self.chosen(estimates), []
        for number, host in enumerate(self.hosts):
            own = chosen[self.machine[chosen] == number]
            error = np.median(abs(np.log(estimates) - self.times)[own])
            parts.append(
                f"{host.name}: choice over best {np.exp(self.losses[own].mean()):.3f}, "
                f"median error of its estimate {np.expm1(error):.0%}"
            )
        return "; ".join(parts)


def fit(options: argparse.Namespace) -> None:
    data = Fit(options.files, options.start and Costs(options.start))
    constants = data.constants(np.ones(len(data.times), bool), options.stiffness, options.only)
    print(f"{len(data.times)} candidates of {len(data.layers)} problems")
    print("before  ", data.summary(data.estimates.at(data.estimates.start)))
    print("fitted  ", data.summary(data.estimates.at(constants)))
    print("held out", data.summary(data.held_out(options.stiffness, options.only)))
    if options.write:
        document = data.estimates.document(float(f"{value:.3g}") for value in constants)
        names = dict.fromkeys(f"{host.name} (target {host.target})" for host in data.hosts)
        machines = " and ".join(names)
        document["origin"] = f"Fitted to {len(data.layers)} drawn problems, timed on {machines}."
        options.write.write_text(json.dumps(document, indent=2) + "\n")
