"""A sum over rows of f(x · w) as a polynomial in the weights w, at a cost of rows plus draws and not their product.

Each row's f is interpolated by a polynomial in t = x · (w - centre). By the multinomial theorem a power of t is a sum
of monomials in x times the same monomials in w - centre, so the rows can be summed before the draws are seen.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from math import comb, factorial, prod
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from mmlppl.arrays import Array, iter_row_blocks

_MIN_ROW_COUNT = 200
_MAX_MONOMIAL_COUNT = 130
_MAX_DEGREE = 4


class _Monomials(NamedTuple):
    """Monomials after the constant. Each step is (parent monomial, variable), whose product is the next one."""

    steps: list[tuple[int, int]]
    degrees: Array
    multinomials: Array

    def evaluate(self, points: Array) -> Array:
        """Return one row per monomial. ``points`` has one row per variable."""
        values = np.ones((len(self.degrees), points.shape[1]))
        for index, (parent, variable) in enumerate(self.steps, 1):
            np.multiply(values[parent], points[variable], out=values[index])
        return values


@cache
def _build_monomials(width: int, degree: int) -> _Monomials:
    products: list[tuple[int, ...]] = [()]
    steps = []
    for parent, product in enumerate(products):  # the loop appends to products, in order of degree
        for variable in range(product[-1] if product else 0, width) if len(product) < degree else ():
            products.append((*product, variable))
            steps.append((parent, variable))
    multinomials = [factorial(len(factors)) / prod(map(factorial, Counter(factors).values())) for factors in products]
    return _Monomials(steps, np.array([len(factors) for factors in products]), np.array(multinomials))


def choose_degree(row_count: int, width: int) -> int | None:
    """Return the polynomial degree, or None if evaluating every row at every draw is about as fast."""
    if row_count < max(_MIN_ROW_COUNT, 4 * width):
        return None
    monomial_budget = min(row_count / 3, _MAX_MONOMIAL_COUNT)
    return next(
        (degree for degree in range(_MAX_DEGREE, 2, -1) if comb(width + degree - 1, width) <= monomial_budget), 2
    )


class PolynomialExpansion:
    """``weight_deviations`` has one row per draw of w - centre. ``scale`` is a typical magnitude of t."""

    def __init__(self, function: Callable[[Array], Array], weight_deviations: Array, scale: float, degree: int) -> None:
        self.function, self.weight_deviations = function, np.ascontiguousarray(weight_deviations.T) / scale
        nodes = hermegauss(degree + 1)[0]
        self.shifts, self.inverse_vandermonde = scale * nodes[:, None], np.linalg.inv(np.vander(nodes, increasing=True))
        # A matrix product applies the last factor of each term.
        self.monomials = _build_monomials(weight_deviations.shape[1], degree - 1)

    def sum_rows(self, weights: Array, matrix: Array, linear: Array) -> tuple[float, Array]:
        """Return the polynomial's constant, and its coefficient on each product of a monomial and a variable."""
        by_power = self.inverse_vandermonde @ self.function(linear + self.shifts) * weights
        coefficients = np.zeros((len(self.monomials.degrees), matrix.shape[1]))
        for rows in iter_row_blocks(len(matrix), len(coefficients), least=256):
            coefficients += (
                self.monomials.evaluate(matrix[rows].T) * by_power[self.monomials.degrees + 1, rows]
            ) @ matrix[rows]
        return by_power[0].sum(), coefficients * self.monomials.multinomials[:, None]

    def evaluate_at_draws(self, constant: float, coefficients: Array) -> Array:
        return constant + np.einsum("vd,vd->d", coefficients.T @ self._monomials_at_draws, self.weight_deviations)

    @cached_property
    def _monomials_at_draws(self) -> Array:
        return self.monomials.evaluate(self.weight_deviations)
