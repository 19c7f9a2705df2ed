"""Terms standardised for the default priors: invariant to units, origins, reference levels and order."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert

from mmlppl.arrays import Array
from mmlppl.errors import require_not_none
from mmlppl.formulas.blocks import Block, ColumnRange
from mmlppl.formulas.design import Design


class StandardTerm(NamedTuple):
    name: str
    degrees: Counter[str]
    block: Block
    span: slice
    root: Array
    """Weights on the columns in ``span``, one column for each of the term's exchangeable effects."""

    @property
    def size(self) -> int:
        return self.root.shape[1]

    def multiply_by_root(self, columns: Array) -> Array:
        """Return ``columns @ root``. A factor's root is I + c11ᵀ, so with many levels the dense product is skipped."""
        if self.size > 100 and len(self.root) == self.size:
            off_diagonal = self.root[0, -1]
            if np.array_equal(self.root, np.eye(self.size) + off_diagonal):
                return columns + off_diagonal * columns.sum(axis=1, keepdims=True)
        return columns @ self.root


def build_standard_terms(design: Design, splits_cells: bool) -> list[StandardTerm]:
    """Return the non-constant terms. With ``splits_cells``, a full-rank ``g:x`` becomes ``x`` and its contrasts."""
    terms, name_counts = [], Counter[str]()
    for block, span in zip(design.blocks[: len(design.block_terms)], design.spans, strict=False):
        for degrees, root in _decompose_block(block, splits_cells):
            name = ":".join(key if power == 1 else f"{key}^{power}" for key, power in sorted(degrees.items()))
            name_counts[name] += 1
            name = f"{name} ({name_counts[name]})" if name_counts[name] > 1 else name
            terms.append(StandardTerm(name, degrees, block, span, root))
    return terms


def _decompose_block(block: Block, splits_cells: bool) -> Iterator[tuple[Counter[str], Array]]:
    def list_components(column_range: ColumnRange) -> list[tuple[list[str], Array]]:
        """Return each component's averaged variables and its root."""
        size = column_range.stop - column_range.start
        if column_range.sums_to_one and splits_cells:
            return [([column_range.source], np.ones((size, 1))), ([], helmert(size).T)]
        # Differences from a reference level have covariance I + 11ᵀ when all the levels are independent.
        return [([], np.eye(size) + column_range.lacks_first * (np.sqrt(size + 1) - 1) / size)]

    for components in product(*map(list_components, block.slabs)):
        degrees = block.degrees - Counter(name for averaged, _ in components for name in averaged)
        root: Array = np.ones((1, 1))
        for _, component_root in reversed(components):
            root = component_root if root.shape == (1, 1) and root[0, 0] == 1 else np.kron(root, component_root)
        if degrees and root.size:
            yield degrees, root


def compute_column_means(design: Design, root: Array, total_weight: float) -> Array | None:
    """Return the working columns' means, from any ``root`` with the working matrix's Gram matrix."""
    return None if design.constant is None else (root @ design.constant) @ root / total_weight


def compute_term_directions(
    design: Design, terms: list[StandardTerm], root: Array, total_weight: float
) -> tuple[Array, list[str]]:
    """Return weights, one column per effect, such that standard normal effects give each term variance 1.

    Each term is scaled jointly, after the constant and its lower-order terms are projected out.
    Also return the names of the terms whose residual is zero, which the data cannot identify.
    """
    means, norms = compute_column_means(design, root, total_weight), np.linalg.norm(root, axis=0)
    ones = None if design.constant is None else root @ design.constant

    def centre_term(term: StandardTerm) -> tuple[Array, Array]:
        """Return the term's weights and values, with its mean subtracted."""
        weights = np.zeros((design.width, term.size))
        weights[term.span], values = term.root, term.multiply_by_root(root[:, term.span])
        if means is None:
            return weights, values
        term_mean = means[term.span] @ term.root
        return weights - np.outer(require_not_none(design.constant), term_mean), values - np.outer(
            require_not_none(ones), term_mean
        )

    directions, uninformed = [np.empty((design.width, 0))], []
    for term in terms:
        weights, values = centre_term(term)
        if lower_terms := _find_lower_order_terms(term, terms):
            lower_weights, lower_values = map(np.hstack, zip(*map(centre_term, lower_terms), strict=True))
            lower_norms = np.concatenate(
                [np.full(lower_term.size, np.linalg.norm(norms[lower_term.span]) or 1.0) for lower_term in lower_terms]
            )
            projection = np.linalg.lstsq(lower_values / lower_norms, values, rcond=1e-13)[0] / lower_norms[:, None]
            weights, values = weights - lower_weights @ projection, values - lower_values @ projection
        residual_norm = np.linalg.norm(values)
        if residual_norm <= 1e-11 * np.linalg.norm(norms[term.span]):
            # The evidence is independent of this scale. Use one that follows the column's units.
            unshifted = root @ design.to_weights(np.eye(design.width, 1, -term.span.start))
            residual_norm = np.linalg.norm(norms[term.span]) or np.linalg.norm(unshifted) or np.sqrt(total_weight)
            uninformed.append(term.name)
        directions.append(weights * np.sqrt(total_weight) / residual_norm)
    return np.hstack(directions), uninformed


def _find_lower_order_terms(term: StandardTerm, terms: list[StandardTerm]) -> list[StandardTerm]:
    if term.degrees.total() < 2:
        return []
    return [other for other in terms if other.degrees.keys() <= term.degrees.keys() and other.degrees < term.degrees]
