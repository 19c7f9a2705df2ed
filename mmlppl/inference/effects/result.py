"""The result type of ``effect``, ``contrast`` and ``slope``."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import ModelError, require_choice
from mmlppl.inference.effects.estimands import Estimands
from mmlppl.inference.effects.ranking import Ranking, compute_ranking
from mmlppl.inference.effects.testing import evaluate_row_hypotheses
from mmlppl.inference.hypotheses.result import Hypotheses, HypothesisTest
from mmlppl.inference.intervals import compute_tails
from mmlppl.progress import shows_progress
from mmlppl.tables.labels import normalize_label

STATISTICS = ("mean", "median", "sd", "lower", "upper", "p_positive")
INESTIMABLE_REASON = "it depends on a combination of levels that has no rows, or on collinear terms"


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Plottable):
    """The posterior of an expected response, of a contrast or of a slope, at some values of the predictors.

    Attributes
    ----------
    table : DataFrame
        The predictors' values, then the posterior's ``mean``, ``median`` and ``sd``, and ``lower`` and ``upper``,
        which bound its central ``prob``. Contrasts and slopes have ``p_positive`` too. A moment that does not exist
        is NaN.
    name : str
        The queried predictor.
    kind : str
        ``"effect"``, ``"slope"``, or a contrast's ``"difference"``, ``"ratio"`` or ``"odds_ratio"``.
    quantity : str
        The estimated quantity, such as ``"median price"``.
    averaging : str
        A description of the averaging over the other predictors.

    Examples
    --------
    >>> rows = {"diet": list("aaabbb"), "growth": [2.1, 1.9, 2.0, 5.1, 4.9, 5.0]}
    >>> mp.fit(mp.Regression("growth ~ diet"), rows).contrast("diet").title
    'Difference in the mean growth between values of diet'
    """

    table: pd.DataFrame
    names: tuple[str, ...]
    """The queried predictors. Only a contrast may have several."""
    kind: str
    quantities: dict[str, str]
    """The estimated quantity, by response name."""
    averaging: str
    notes: tuple[str, ...]
    prob: float
    estimands: Estimands
    is_continuous: bool
    """Whether a line may join the values of ``name``."""
    has_categories: bool
    """Whether the key ``category`` holds the response's levels."""
    unit: str
    """What a slope is per."""

    @shows_progress("Drawing")
    def get_draws(self) -> pd.DataFrame:
        """Joint, equally weighted draws from the posterior.

        Returns
        -------
        DataFrame
            A column for each row of ``table``, labelled by that row's keys.

        Examples
        --------
        >>> rows = {"diet": list("aaabbb"), "growth": [2.1, 1.9, 2.0, 5.1, 4.9, 5.0]}
        >>> mp.fit(mp.Regression("growth ~ diet"), rows).effect("diet").get_draws().median().round().to_dict()
        {'a': 2.0, 'b': 5.0}
        """
        return pd.DataFrame(self.estimands.resample_posterior().T, columns=self.row_labels, copy=True)

    @shows_progress("Testing")
    def test_hypothesis(self, hypothesis: Hypotheses) -> HypothesisTest:
        """The posterior probability of a statement about the result, and the Bayes factor against its negation.

        Parameters
        ----------
        hypothesis : str or list of str
            Such as ``"value > 0.02"``, which is tested for each row. ``value[a]`` is the row that ``get_draws``
            labels ``a``.

        Returns
        -------
        HypothesisTest
            As for ``Fit.test_hypothesis``. The prior is that of the same query.

        Examples
        --------
        >>> rows = {"diet": list("aaabbb"), "growth": [2.1, 1.9, 2.0, 5.1, 4.9, 5.0]}
        >>> contrast = mp.fit(mp.Regression("growth ~ diet"), rows).contrast("diet")
        >>> contrast.test_hypothesis("value > 1").table["probability"].round(1).tolist()
        [1.0]
        """
        return evaluate_row_hypotheses(self.estimands, self.row_labels, hypothesis)

    @shows_progress("Ranking")
    def rank_levels(self, best: str = "highest") -> Ranking:
        """For an effect: the probability that each level is the best, and the expected loss from choosing it.

        Parameters
        ----------
        best : "highest" or "lowest"
            Which expected response is preferred.

        Returns
        -------
        Ranking
            ``.table`` has ``probability_best`` and ``expected_loss``, each with its Monte Carlo error. With ``by``,
            the levels are ranked at each of its values.

        Examples
        --------
        >>> rows = {"diet": list("aaabbb"), "growth": [2.1, 1.9, 2.0, 5.1, 4.9, 5.0]}
        >>> effect = mp.fit(mp.Regression("growth ~ diet"), rows).effect("diet")
        >>> effect.rank_levels().table["probability_best"].round(1).tolist()
        [0.0, 1.0]
        """
        require_choice("best", best, ("highest", "lowest"))
        if self.kind != "effect":
            raise ModelError(f"rank_levels compares expected responses. Call it on effect({self.name!r}).")
        other_keys, rows = self.keys[1:], np.arange(len(self.table))
        strata = self.table.groupby(other_keys).indices.values() if other_keys else [rows]
        ranking = compute_ranking(self.estimands.posterior_draws, strata, 1 if best == "highest" else -1)
        # The loss has a mean only if every level does.
        for stratum in strata:
            if self.table["mean"].iloc[stratum].hasnans:
                ranking.loc[stratum, ["expected_loss", "expected_loss_se"]] = np.nan
        notes = [f"expected_loss is the mean distance from the best {self.name}, in the {self.quantity}."]
        if ranking.isna().any(axis=None):
            notes.append(
                "A cell is empty if any of the levels is not estimable or has no mean. Select others with at=."
            )
        title = f"Which {self.name} has the {best} {self.quantity}"
        return Ranking(self.table[self.keys].join(ranking), title, notes)

    def with_prob(self, prob: float) -> Effects:
        """Return a copy for plotting, whose intervals have the probability ``prob``. It has no notes."""
        lower, upper = self.estimands.compute_quantiles(compute_tails(prob))
        return replace(self, table=self.table.assign(lower=lower, upper=upper), prob=prob, notes=())

    @property
    def name(self) -> str:
        return " and ".join(self.names)

    @property
    def is_inestimable(self) -> Array:
        """A mask of the rows that are NaN because the data do not identify them."""
        return self.estimands.is_inestimable

    @property
    def row_labels(self) -> list[str]:
        rows = list(self.table[self.keys].itertuples(index=False))
        labels = [", ".join(map(format_value, row)) for row in rows] if self.keys else [self.name]
        if len(set(labels)) == len(labels):
            return labels
        return [f"{index}: {label}" for index, label in enumerate(labels)]  # rounding has merged close values

    @property
    def quantity(self) -> str:
        return " and ".join(self.quantities.values())

    @property
    def keys(self) -> list[str]:
        """The names of the columns that identify each row."""
        return [name for name in self.table.columns if name not in STATISTICS]

    @property
    def null_value(self) -> float | None:
        return {"effect": None, "ratio": 1.0, "odds_ratio": 1.0}.get(self.kind, 0.0)

    @property
    def title(self) -> str:
        if len(self.names) > 1:
            kind = self.kind.replace("_", " ")
            outer = "Difference" if kind == "difference" else "Ratio"
            return f"{outer} of {kind}s in the {self.quantity} between values of {self.name}"
        return {
            "effect": f"{self.quantity[0].upper()}{self.quantity[1:]} by {self.name}",
            "slope": f"Change in the {self.quantity} for each {self.unit} of {self.name}",
            "difference": f"Difference in the {self.quantity} between values of {self.name}",
            "ratio": f"Ratio of the {self.quantity} between values of {self.name}",
            "odds_ratio": f"Odds ratio for the {self.quantity} between values of {self.name}",
        }[self.kind]

    def build_display(self) -> DisplayContent:
        display_table = self.table.assign(**{key: self.table[key].map(format_value) for key in self.keys})
        display_table = display_table.set_index(self.keys) if self.keys else display_table.set_axis([self.name])
        return DisplayContent(self.title, display_table, self.notes)


def format_value(value: object) -> str:
    if isinstance(value, np.datetime64):
        return normalize_label(pd.Timestamp(value))
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.{max(4, len(f'{abs(value):.0f}') + 2)}g}"
    return normalize_label(value)
