"""Effects of a regression's predictors in response units, for one posterior or a weighted average of several.

``Fit.effect``, ``Fit.contrast`` and ``Fit.slope`` describe the arguments.
"""

from mmlppl.inference.effects.queries import WeightedPosteriors, compute_contrast, compute_effect, compute_slope
from mmlppl.inference.effects.query_arguments import At, By
from mmlppl.inference.effects.result import Effects

__all__ = ["At", "By", "Effects", "WeightedPosteriors", "compute_contrast", "compute_effect", "compute_slope"]
