"""The bias-variance decomposition along a ridge path (PRML 3.2)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmlppl.arrays import Array
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import DataError, require_count, require_positive, resolve_seed
from mmlppl.families.regression import Regression
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import Functions
from mmlppl.priors.base import SCALE_BOUNDS
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table

DEFAULT_PENALTIES = tuple(np.logspace(-4, 3, 22))


@dataclass(frozen=True, repr=False)
class BiasVariance(Plottable):
    """``table`` has ``bias_squared``, ``variance``, ``noise`` and ``expected_loss`` for each penalty."""

    table: pd.DataFrame

    @property
    def best(self) -> float:
        return float(self.table["expected_loss"].idxmin())

    def build_display(self) -> DisplayContent:
        return DisplayContent(
            "Bias and variance", self.table, [f"The expected squared loss is least at λ = {self.best:.4g}."]
        )


@shows_progress("Simulating")
def bias_variance(
    formula: str,
    truth: Callable[[pd.DataFrame], ArrayLike],
    inputs: Data | Callable[[np.random.Generator], Data],
    noise_sd: float,
    penalties: Sequence[float] = DEFAULT_PENALTIES,
    *,
    test: Data = None,
    datasets: int = 200,
    functions: Functions | None = None,
    seed: int | None = 0,
) -> BiasVariance:
    """Decompose the squared loss of the fit that minimises ‖y − Φw‖² + λ‖w‖², when y = truth(inputs) + noise.

    Parameters
    ----------
    formula : str
        The model whose coefficients are penalised.
    truth : callable
        Maps a DataFrame of predictors to the noise-free response.
    inputs : table or callable
        A table of predictors, for which the result is exact, or a function that draws one from a random generator.
    noise_sd : float
        The sd of the noise about the truth.
    penalties : sequence of float
        The values of λ.
    test : table
        The rows over which the loss is averaged and the bases are placed: by default the inputs, or 20 drawn tables.
    datasets : int
        The number of tables to draw, if ``inputs`` is a function.
    functions : mapping
        Custom functions that the formula calls.
    seed : int or None
        The same seed gives the same result.

    Returns
    -------
    BiasVariance
        ``.table`` has ``bias_squared``, ``variance``, ``noise`` and ``expected_loss`` for each penalty.

    Examples
    --------
    >>> inputs = {"x": np.linspace(0, 1, 25)}
    >>> result = mp.bias_variance("y ~ rbf(x, 9)", lambda rows: np.sin(6 * rows.x), inputs, 0.3, [0.01, 10])
    >>> result.table[["bias_squared", "variance"]].round(3).values.tolist()
    [[0.0, 0.027], [0.113, 0.005]]
    """
    noise_var = SCALE_BOUNDS.require_value("noise_sd", noise_sd) ** 2
    strengths = np.array([require_positive("each penalty", penalty) for penalty in np.ravel(penalties).tolist()])
    require_count("The number of penalties", len(strengths))
    rng, dataset_count = np.random.default_rng(resolve_seed(seed)), require_count("datasets", datasets)
    tables = [coerce_table(inputs(rng)) for _ in range(dataset_count)] if callable(inputs) else [coerce_table(inputs)]
    if test is None:
        test = pd.concat([coerce_table(inputs(rng)).frame for _ in range(20)]) if callable(inputs) else tables[0]
    test = coerce_table(test)
    design = Regression(formula, functions=functions).learn_plain_design(test)
    training = (_evaluate_design_and_truth(design, truth, table) for table in tables)
    return BiasVariance(
        _decompose_loss(training, *_evaluate_design_and_truth(design, truth, test), strengths, noise_var)
    )


def _decompose_loss(
    training: Iterable[tuple[Array, Array]], test_matrix: Array, target: Array, strengths: Array, noise_var: float
) -> pd.DataFrame:
    """Conditional on the inputs a ridge fit is linear in y, so its mean and variance have closed forms."""
    sums, squares = np.zeros((2, len(strengths), len(target)))
    noise_variances = []
    for matrix, values in training:
        left, singular, right = np.linalg.svd(matrix, full_matrices=False)
        gains, loadings = singular / (singular**2 + strengths[:, None]), test_matrix @ right.T
        error = (gains * (values @ left)) @ loadings.T - target  # bias conditional on these inputs
        sums, squares = sums + error, squares + error**2
        noise_variances.append(noise_var * gains**2 @ (loadings**2).mean(axis=0))

    dataset_count = len(noise_variances)
    bias_squared = ((sums / dataset_count) ** 2).mean(axis=1)
    input_variance = (squares / dataset_count).mean(axis=1) - bias_squared
    variance = np.mean(noise_variances, axis=0) + input_variance
    table = pd.DataFrame({"bias_squared": bias_squared, "variance": variance}, pd.Index(strengths, name="penalty"))
    return table.assign(noise=noise_var, expected_loss=bias_squared + variance + noise_var)


def _evaluate_design_and_truth(
    design: Design, truth: Callable[[pd.DataFrame], ArrayLike], table: Table
) -> tuple[Array, Array]:
    values = np.asarray(truth(table.frame.copy()), dtype=float)
    if values.shape != (len(table),) or not np.isfinite(values).all():
        raise DataError(f"truth must return one finite value for each of the {len(table)} rows of its argument.")
    return design.build_matrix(design.validate_table(table), moved=False), values
