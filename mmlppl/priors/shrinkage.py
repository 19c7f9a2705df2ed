"""The default prior where maximum likelihood is unsound. It interpolates between ridge and the horseshoe."""

from dataclasses import dataclass
from typing import ClassVar

from mmlppl.priors.horseshoe import Horseshoe
from mmlppl.priors.shares import Beta


@dataclass(frozen=True, repr=False)
class Shrinkage(Horseshoe):
    """As ``Horseshoe``, but each local_sd is raised to the power tail_weight ~ Beta(1, 2).

    A tail weight near 0 is ridge, which suits many small effects, and one near 1 is the horseshoe.

    Parameters
    ----------
    scale : float
        As for ``Horseshoe``.

    Examples
    --------
    >>> mp.Regression("y ~ .", prior=mp.Shrinkage(0.1)).prior
    Shrinkage(scale=0.1)
    """

    tail_weight: ClassVar[Beta | None] = Beta(1, 2)

    @property
    def fit_note(self) -> str:
        return "The terms are many for the rows, so the prior shrinks them towards 0, by as much as the data support."
