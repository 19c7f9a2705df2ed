"""The covariance structures, each defined by which parameters the components share."""

from typing import NamedTuple


class Structure(NamedTuple):
    per_component: bool
    per_column: bool
    correlated: bool
    sklearn_name: str

    def get_scale_shape(self, k: int, column_count: int) -> tuple[int, int]:
        return k if self.per_component else 1, column_count if self.per_column else 1


STRUCTURES = {
    "full": Structure(True, True, True, "full"),
    "tied": Structure(False, True, True, "tied"),
    "diagonal": Structure(True, True, False, "diag"),
    "spherical": Structure(True, False, False, "spherical"),
}
LKJ_ETA = 2.0
