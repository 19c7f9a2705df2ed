"""``minimize_risk``, with a fixed penalty strength or one selected by cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmlppl.errors import resolve_seed
from mmlppl.evaluation.cross_validation import Folds, cross_validate
from mmlppl.formulas.expression import Functions
from mmlppl.inference.risk import Risk, RiskFit
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table


@shows_progress("Minimising")
def minimize_risk(
    formula: str,
    data: Data,
    loss: str = "squared",
    penalty: str | float = "l2",
    strength: float | Sequence[float] = 0.0,
    *,
    solver: str = "batch",
    folds: Folds = 10,
    functions: Functions | None = None,
    seed: int | None = 0,
    missing: str = "raise",
) -> RiskFit:
    """Minimise mean(loss) + strength · Σ|w|^q over the coefficients w.

    Parameters
    ----------
    formula, loss, penalty, solver, functions
        As for ``Risk``.
    data : table
        The training rows.
    strength : float or sequence of float
        If a sequence, cross-validation selects one value.
    folds : int or splitter
        The folds that select ``strength``.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to drop the rows that have missing values.

    Returns
    -------
    RiskFit
        ``.coef``, ``.predict(new)``, ``.decision_function(new)`` and ``.risk(loss, data)``. ``.path`` holds the
        cross-validation, if there was one.

    Examples
    --------
    >>> mp.minimize_risk("y ~ x", {"x": [-1, 1], "y": [0, 4]}, strength=1).coef.round(2).tolist()
    [2.0, 1.0]
    """
    strengths: Any = strength if np.ndim(strength) else [strength]
    risks = {candidate: Risk(formula, loss, penalty, candidate, solver, functions) for candidate in strengths}
    table, seed = coerce_table(data), resolve_seed(seed)
    path = cross_validate(risks, table, folds, seed=seed, missing=missing) if len(risks) != 1 else None
    risk = risks[strengths[0] if path is None else path.best]
    risk_fit = risk.bind(table.select_complete(risk.list_required_columns(table), missing)).minimise(seed)
    risk_fit.path = path
    return risk_fit
