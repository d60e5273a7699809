"""The planner's problem as a mixed-integer program, which SciPy hands to HiGHS.

Each value of each variable has a binary column. Each link has a column for each pair of what its
two ends can be, and those add up to the ends' own.
"""

import time
from typing import Any

import numpy as np
from scipy import optimize, sparse

import shardwise as sw

EXPOSED = 0  # The first term. Times that overlap follow it, and then the peaks of memory.
STATES = 3


def within(states: int, state: Any) -> Any:
    return (states >> state & 1).astype(bool)


class Program:
    def __init__(self, problem: Any) -> None:
        self.problem = problem
        numbers = problem.numbers()
        self.width, self.height = 1, numbers["terms"]  # Column 0 is the longest time.
        self.entries: list[tuple[Any, Any, Any]] = []
        self.arrays: dict[int, Any] = {}
        self.values = [self.add_variable(*variable) for variable in numbers["variables"]]
        self.binaries, self.choices = self.width, self.height
        for link in numbers["links"]:
            self.add_link(*link)
        self.times, self.terms = numbers["times"], numbers["terms"]

    def array(self, shared: list[float]) -> Any:
        if id(shared) not in self.arrays:
            self.arrays[id(shared)] = np.array(shared)
        return self.arrays[id(shared)]

    def columns(self, count: int) -> Any:
        self.width += count
        return np.arange(self.width - count, self.width)

    def put(self, rows: Any, columns: Any, amounts: Any) -> None:
        rows, columns, amounts = np.broadcast_arrays(rows, columns, amounts)
        self.entries.append(tuple(part[amounts != 0] for part in (rows, columns, amounts)))

    def add_variable(self, size: int, states: tuple[int, ...], charges: list[Any]) -> Any:
        columns = self.columns(size * len(states))
        state, choice = np.repeat(states, size), np.tile(np.arange(size), len(states))
        for term, when, amounts, scale in charges:
            self.put(term, columns, scale * self.array(amounts)[choice] * within(when, state))
        self.put(self.height, columns, 1)
        self.height += 1
        return columns, state, choice

    def add_link(
        self, ends: list[Any], prices: Any, shards: Any, when: int, needs: int, tolls: list[Any]
    ) -> None:
        sides = []
        for side, (variable, layouts) in enumerate(ends):
            columns, state, choice = self.values[variable]
            # States that the link cannot tell apart count as one.
            sets = [(needs, when)[side], *(toll[1][side] for toll in tolls)]
            marks = [[states >> s & 1 for states in sets] for s in range(STATES)]
            state = np.array([marks.index(mark) for mark in marks])[state]
            keys, places = np.unique(
                self.array(layouts)[choice] * STATES + state, return_inverse=True
            )
            self.put(self.height + places, columns, -1)
            sides.append((self.height + np.arange(len(keys)), keys // STATES, keys % STATES))
            self.height += len(keys)
        pairs = np.indices([len(side[0]) for side in sides]).reshape(2, -1)
        both = np.array([np.array(side)[:, p] for side, p in zip(sides, pairs, strict=True)])
        price = self.array(prices)[both[0, 1] * len(shards) + both[1, 1]]
        allowed = np.isfinite(price) & (~within(when, both[1, 2]) | within(needs, both[0, 2]))
        (rows, source, early), (other_rows, target, late) = both[:, :, allowed]
        columns = self.columns(len(rows))
        self.put([rows, other_rows], columns, 1)
        for term, states, is_rebate, scale in tolls:
            amount = -self.array(shards)[source] * (source == target)
            amount = amount if is_rebate else price[allowed]
            pays = within(states[0], early) & within(states[1], late)
            self.put(term, columns, scale * amount * pays)

    def solve(self, memory: float, unit: float, **options: float) -> sw.Plan | None:
        """`unit` is about a step's seconds. None if it finds no plan."""
        rows, columns, amounts = map(np.concatenate, zip(*self.entries, strict=True))
        units = np.ones(self.height)
        units[: self.times], units[self.times : self.terms] = unit / 1e3, memory / 1e3
        amounts = amounts / units[rows]
        exposed = rows == EXPOSED
        costs = np.bincount(columns[exposed], amounts[exposed], self.width)
        costs[0] = 1
        shape = (self.height, self.width)
        matrix = sparse.csr_array((amounts, (rows, columns)), shape)
        overlapping = np.arange(1, self.times)
        matrix -= sparse.csr_array((overlapping * 0 + 1, (overlapping, overlapping * 0)), shape)
        low, high = np.zeros((2, self.height))
        low[: self.terms], high[EXPOSED], high[self.times : self.terms] = -np.inf, np.inf, 1e3
        low[self.terms : self.choices] = high[self.terms : self.choices] = 1
        is_binary = np.arange(self.width) < self.binaries
        is_binary[0] = False
        limits = optimize.LinearConstraint(matrix, low, high)
        start = time.perf_counter()
        found = optimize.milp(costs, integrality=is_binary, constraints=limits, options=options).x
        self.seconds = time.perf_counter() - start
        if found is None:
            return None
        return self.problem.plan([int(found[own].argmax()) for own, _, _ in self.values])
