"""What a family of models supplies. Fitting, checking and comparing use nothing else."""

from __future__ import annotations  # inspect.signature must not evaluate names that are imported lazily

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, Rows, iter_row_blocks
from mmlppl.backend.forms import FastForm
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import Exact, Expectation, PointEstimate, Reference, Request, State, Variable, flatten_draws
from mmlppl.errors import DataError, ModelError
from mmlppl.priors import format_parameter
from mmlppl.tables.observed import Observed
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.stream import Stream, coerce_stream
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm

NO_ROWS = (
    "This needs the training rows, which a streamed fit does not hold, nor a loaded one by default. "
    "Fit the model to a table in memory, or save it with include_data=True."
)


TEXTBOOK_PREFIX = "_textbook::"


class TextbookValue(NamedTuple):
    """Draws of one of the textbook form's variables."""

    values: Array
    log_jacobian: Array | float = 0.0
    """Brings the fast form's density to this variable."""


@dataclass(frozen=True, repr=False)
class Model(ABC):
    """A declaration. It holds no rows, and no call changes it."""

    def __repr__(self) -> str:
        first, *others = (field for field in fields(self) if field.repr)
        arguments = ((field.name, getattr(self, field.name), field.default) for field in others)
        formatted = (
            f"{name}={format_parameter(value)}"
            for name, value, default in arguments
            if value is not None and value != default
        )
        return f"{type(self).__name__}({', '.join([format_parameter(getattr(self, first.name)), *formatted])})"

    @property
    def title(self) -> str:
        """A short name, for a model that was not given one."""
        return repr(self)

    @abstractmethod
    def list_required_columns(self, table: Table) -> list[str]:
        """The columns that the model reads."""

    @abstractmethod
    def bind(self, table: Table) -> Problem:
        """Attach complete rows, and fill in every default from them."""

    @abstractmethod
    def predict(self, draws: Draws, table: Table) -> Prediction:
        """The predictive distribution that some draws imply. The model must be resolved."""

    def widen_prior(self, factor: float, beyond: Model | None = None) -> Model:
        """The resolved model with its main prior ``factor`` times as wide: only on what ``beyond`` lacks, if given."""
        raise ModelError(f"{type(self).__name__} has no prior width to vary.")

    @property
    def is_binary(self) -> bool:
        """Whether the response is one of two labels."""
        return False

    def round_response(self, step: float) -> Model | None:
        """The same model of a response that was rounded to multiples of ``step``, if there is one."""
        return None

    def drop_priors(self) -> Model:
        """The same likelihood, under priors that no table can make improper."""
        return self

    def drop_row_sums(self) -> Model:
        """The resolved model without any sums over its rows. Binding it to those rows computes them again."""
        return self

    def extend_problem(self, problem: Problem, more: Table) -> Problem:
        """This resolved model on a problem's rows and some more."""
        return self.create_problem(problem.rows.append_rows(more))

    def restore_problem(self, observed: Observed, state: State) -> Problem | None:
        """The problem again, from its ``get_state``, if that is enough to solve it."""
        return None

    def bind_stream(self, models: Sequence[Model], source: Stream, missing: str) -> list[Problem] | None:
        """Bind these models together to rows that come in blocks, if their families allow it."""
        return None

    def create_problem(self, data: Data, missing: str = "raise") -> Problem:
        source = coerce_stream(data)
        if source and (streamed := self.bind_stream([self], source, missing)):
            return streamed[0]
        table = coerce_table(data)
        return self.bind(table.select_complete(self.list_required_columns(table), missing))

    def to_pymc(self, data: Data, *, missing: str = "raise") -> pm.Model:
        """The model as a textbook writes it: an ordinary PyMC model, to read, sample and extend.

        Parameters
        ----------
        data : table
            The rows, on which the defaults are resolved.
        missing : "raise" or "drop"
            What to do with rows that lack a value which the model needs.

        Returns
        -------
        pm.Model

        Examples
        --------
        >>> mp.Proportion("hit").to_pymc({"hit": [1, 1, 0]}).free_RVs
        [p]
        """
        return self.create_problem(coerce_table(data), missing).build_textbook_model()


class Problem(ABC):
    """A resolved model together with its rows."""

    model: Model
    table: Table
    observed: Observed
    variables: list[Variable]
    notes: tuple[str, ...] = ()
    parts: Sequence[Problem] = ()
    """Independent problems of which this one is the product. Each is sampled separately."""
    improper = False
    unbounded: str | None = None
    """Why the evidence is infinite, where it is."""
    tuned: dict[str, float] = {}  # noqa: RUF012
    """The scales that were set by maximising the evidence."""
    null_space: Array | None = None
    """A regression's directions that the rows leave to the prior, as columns of working weights."""
    coarse_step: float | None = None
    """The step in which the response was recorded, if it is so coarse that a density would overstate the fit."""

    @abstractmethod
    def build_textbook_model(self) -> pm.Model:
        """The model as an ordinary PyMC model."""

    def compute_textbook_values(self, draws: Draws) -> dict[str, TextbookValue]:
        """The fast form's draws, under the names of the textbook form's free variables."""
        private_last = sorted(draws, key=lambda name: name.startswith("_"))
        return {name.removeprefix("_"): TextbookValue(draws[name]) for name in private_last}

    def build_fast_form(self) -> FastForm | None:
        """A compiled form for NUTS. With None, NUTS samples ``textbook()``."""
        return None

    def build_tempered_form(self, row: int, power: float) -> FastForm:
        """The fast form, with one row's likelihood raised to a power. A form that has ``candidates`` needs it."""
        raise NotImplementedError

    def find_solution(self, request: Request) -> Exact | None:
        """The answer without MCMC, if there is one that meets the request."""
        return None

    def restore_solution(self, state: State) -> Exact | None:
        return self.find_solution(Request("exact"))

    def find_reference(self, seed: int) -> Reference | None:
        return self.find_solution(Request("check", seed))

    @abstractmethod
    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        """One row per row of data and one column per draw, on the observed scale."""

    @abstractmethod
    def maximize_likelihood(self) -> PointEstimate:
        """Raises ``ModelError``, with the reason, where there is no maximum."""

    @abstractmethod
    def sample_prior(self, rng: np.random.Generator) -> Draws:
        """One draw."""

    @abstractmethod
    def simulate(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        """New values for the observed columns, given one draw."""

    def simulate_values(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        """As ``simulate``, but as the numbers that ``observed`` holds."""
        return self.simulate(draw, rng)

    def compute_invariants(self, draws: Draws) -> dict[str, Array]:
        """Quantities that no relabelling or rotation changes."""
        labels = [label for variable in self.variables for label in variable.labels]
        return dict(zip(labels, flatten_draws(self.variables, draws).T, strict=True))

    def compute_checked_quantities(self, draws: Draws) -> dict[str, Array]:
        """The quantities that ``check`` tests."""
        return self.compute_invariants(draws)

    def compute_integrated_log_likelihood(self, draws: Draws) -> Array | None:
        """Like ``compute_log_likelihood`` of every row, with some variables integrated out given the other rows."""
        return None

    def compute_group_log_likelihood(self, draws: Draws, codes: Array, rng: np.random.Generator) -> Array:
        """Of the rows with each code together, at each draw. Variables that only they inform may be integrated out."""
        totals = np.zeros((codes.max() + 1, len(next(iter(draws.values())))))
        for rows in iter_row_blocks(len(codes), totals.shape[1]):
            np.add.at(totals, codes[rows], self.compute_log_likelihood(draws, rows))
        return totals

    def find_singleton_rows(self, draws: Draws) -> Array:
        """The rows that PSIS cannot leave out at any Pareto k, since some parameters depend on them alone."""
        return np.empty(0, dtype=int)

    def find_unpredictable_rows(self, candidates: Array) -> Array:
        """Those of the ``candidates`` that only the prior can predict once they are left out."""
        return candidates[:0]

    def find_posterior_mode(self, sample: Callable[[], Draws]) -> PointEstimate | None:
        """None leaves it to a search on the fast form. ``sample`` gives posterior draws, if they are needed."""
        return None

    def join_draws(self, draws: Sequence[Draws]) -> Draws:
        """The draws of the ``parts``, as one set."""
        raise NotImplementedError

    def get_state(self) -> State:
        """The summary of the rows that ``Model.restore_problem`` needs."""
        return {}

    @property
    def rows(self) -> Table:
        """The table, for work that cannot do without it."""
        if not len(self.table):
            raise DataError(NO_ROWS)
        return self.table

    @property
    def fingerprint(self) -> str:
        """Of the columns that the model reads, whatever their order or source. Without rows, of the response."""
        if not len(self.table):
            return self.observed.fingerprint()
        table = self.table
        columns = {
            name: table.get_numbers(name) + 0.0 if table.is_numeric(name) else table.get_labels(name)
            for name in sorted(table.names)
        }
        return f"{pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False).to_numpy().sum():016x}"

    def predict(self, draws: Draws, table: Table) -> Prediction:
        return self.attach_history(self.model.predict(draws, table))

    def attach_history(self, prediction: Prediction) -> Prediction:
        """Give ``prediction`` the training rows, for its plot."""
        prediction.history = (self.table, self.observed) if len(self.table) else None
        return prediction

    def require_saveable_without_rows(self) -> None:  # noqa: B027
        """Raise if the resolved model itself holds values of single rows."""

    def state_discloses_rows(self) -> bool:
        """Whether some row's values can be computed from ``get_state`` or from the solution's."""
        return False

    def has_same_state(self, other: Problem) -> bool:
        """Whether the rows' summaries agree. This stands in for a fingerprint that covers only the response."""
        return True

    def compute_conditional_cdf(self, draws: Draws, rows: Rows, rng: np.random.Generator) -> Array:
        """Like ``compute_log_likelihood``, but the probability of a value below each observed one."""
        raise ModelError("LOO-PIT needs a regression with one output.")

    def complete_draws(self, draws: Draws) -> Draws:
        """Add the family's private draws, which prediction needs, to draws of ``variables``.

        Draws of ``textbook()`` also hold its constrained and derived variables, flattened, under ``TEXTBOOK_PREFIX``.
        """
        return draws

    def estimate_rounding_error(self, draws: Draws) -> float:
        """How far rounding alone can move the textbook form's log density at these draws."""
        return 0.0

    @property
    def log_jacobian(self) -> float:
        """Brings the fast form's density from a transformed response back to the observed one."""
        return 0.0

    def with_model(self, model: Model) -> Problem:
        """The same rows under a resolved model that differs only in its priors."""
        return model.bind(self.rows)

    def drop_rows(self, rows: Rows) -> Problem:
        """The same resolved model on the other rows."""
        return self.model.bind(self.rows.take(np.delete(np.arange(len(self.table)), rows)))


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        hint = f" Write Regression({model!r})." if isinstance(model, str) else ""
        raise ModelError(f"Expected a model such as Regression('y ~ x'), not {type(model).__name__}.{hint}")
    return model


def compute_density_expectations(problem: Problem, draws: Draws, rows: Array, exact: Array) -> list[Expectation]:
    """The predictive density of some observed rows, except where only rare draws carry it."""
    densities = np.exp(problem.compute_log_likelihood(draws, rows))
    return [
        Expectation(f"prediction at {problem.table.describe_rows([row])}", "density", values, float(value))
        for row, values, value in zip(rows, densities, exact, strict=True)
        if values.std() < 2 * values.mean()
    ]


def select_draw(draws: Draws, index: int) -> Draws:
    return {name: values[index : index + 1] for name, values in draws.items()}
