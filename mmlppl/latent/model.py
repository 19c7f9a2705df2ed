"""A resolved regression as the solvers see it: a prior on effects, and each predictor's map from those effects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from mmlppl.arrays import LOG_2PI, Array, Draws, compute_column_norms
from mmlppl.errors import ModelError, require_not_none
from mmlppl.latent.prior import LatentPrior
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.priors.coefficients import FLAT_SD
from mmlppl.solvers.factor import RANK_TOLERANCE
from mmlppl.solvers.loadings import EffectMap
from mmlppl.terms import DenseTerm, FixedTerms, GroupEffects, LinearPredictor, build_dense_terms, build_group_terms
from mmlppl.terms.ancillary import AncillaryEffects
from mmlppl.terms.hyperparameters import DRAW_PREFIX, Hyperparameter


class LatentModel:
    def __init__(
        self, specification: Specification, dense_terms: Sequence[DenseTerm], centres: dict[str, Array]
    ) -> None:
        """``centres`` has the working weights when all effects are zero, by predictor, where those are not zero."""
        self.predictors, self.centres, self.likelihood = (
            specification.linear_predictors,
            centres,
            specification.likelihood,
        )
        self.parameters = {
            "noise_sd": require_not_none(specification.noise_scale),
            **specification.likelihood.parameters,
        }
        hyperparameters = [Hyperparameter(name, (scale,)) for name, scale in self.parameters.items()]
        self.noise_structure = specification.noise_structure
        hyperparameters += [self.noise_structure.hyperparameter] if self.noise_structure else []
        group_terms = [term for predictor in self.predictors for term in build_group_terms(predictor)]
        state = specification.design.learnt
        self.prior = LatentPrior(hyperparameters, dense_terms, group_terms, state.typical_weight, state.pilot_mode)
        self.log_flat_volume = self.flat_count * (np.log(FLAT_SD) + LOG_2PI / 2)
        """Turns the wide Gaussians that stand for flat priors into a density of 1 on the coefficients."""

    @classmethod
    def from_specification(cls, specification: Specification, root: Array) -> LatentModel:
        """``root`` has the working matrix's inner products. A flat prior needs them for its units and rank."""
        terms, centres, mean = [], {}, specification.linear_predictors[0]
        for predictor in specification.linear_predictors:
            predictor_terms, centres[predictor.name] = _locate_terms(predictor)
            terms += predictor_terms
        if ancillary_prior := specification.likelihood.ancillary_prior:
            terms.append(AncillaryEffects.from_prior(ancillary_prior))
        intercept, fixed, *others = terms
        assert isinstance(fixed, FixedTerms)
        log_jacobian = 0.0
        if fixed.declared.scale == FLAT_SD:
            fixed, log_jacobian = _equilibrate_flat_terms(intercept, fixed, mean, root)
        model = cls(specification, [intercept, fixed, *others], centres)
        model.log_flat_volume += log_jacobian
        return model

    @cached_property
    def flat_indices(self) -> Array:
        """Of the effects that have a flat prior."""
        prior = self.prior
        is_flat = np.array([block.local_scale == FLAT_SD for block in prior.blocks])
        is_flat |= prior.is_fixed & (prior.fixed_terms.declared.scale == FLAT_SD)
        return np.flatnonzero(is_flat[prior.layout.block_of])

    @property
    def flat_count(self) -> int:
        return len(self.flat_indices)

    @property
    def has_intercept(self) -> bool:
        """Whether the first effect is in use."""
        return bool(self.prior.dense_terms[0].directions.any())

    @cached_property
    def effect_maps(self) -> list[EffectMap]:
        """One for each predictor. The first is the mean's."""
        return list(map(self._build_effect_map, self.predictors))

    @cached_property
    def ancillary_map(self) -> EffectMap | None:
        prior = self.likelihood.ancillary_prior
        return prior and EffectMap(prior.mean, self._stack_directions("ancillary", len(prior.mean)))

    def _stack_directions(self, predictor_name: str, width: int) -> Array:
        return np.hstack([
            term.directions if term.predictor_name == predictor_name else np.zeros((width, term.directions.shape[1]))
            for term in self.prior.dense_terms
        ])  # fmt: skip

    def _build_effect_map(self, predictor: LinearPredictor) -> EffectMap:
        width, group_terms = predictor.design.width, self.prior.group_terms
        dense, centre = self._stack_directions(predictor.name, width), self.centres.get(predictor.name, np.zeros(width))
        if not group_terms:
            return EffectMap(centre, dense)
        # Another predictor's groupings have blocks with no rows.
        blocks = [term.standardiser[: None if term.predictor_name == predictor.name else 0] for term in group_terms]
        pairs = zip(group_terms, blocks, strict=True)
        by_level = [sparse.kron(sparse.eye_array(term.shape[0]), sparse.coo_array(block)) for term, block in pairs]
        return EffectMap(centre, dense, sparse.csr_array(sparse.block_diag(by_level)), block_diag(*blocks))

    def _list_group_terms(self, predictor: LinearPredictor, roots: list[Array]) -> Iterator[tuple[GroupEffects, Array]]:
        """Yield a predictor's terms, each with the roots of its covariance on the columns as written."""
        for term, root in zip(self.prior.group_terms, roots, strict=True):
            if term.predictor_name == predictor.name:
                yield term, term.standardiser @ root

    def build_hyperparameter_draws(self, points: Array) -> Draws:
        """Return the variables that are functions of the hyperparameters alone."""
        values = self.prior.space.split(points)
        draws = {DRAW_PREFIX + name: entries for name, entries in values.items()}
        draws |= {name: np.exp(values[name][:, 0]) for name in self.parameters}
        if self.noise_structure:
            draws["noise_corr"] = self.noise_structure.build_correlations(values["noise_corr"])
        for dense_term in self.prior.dense_terms:
            draws |= dense_term.build_draws(values)
        roots = self.prior.build_level_roots(points)
        for predictor in self.predictors:
            sds, correlations = [], []
            for term, root in self._list_group_terms(predictor, roots):
                sds.append(np.linalg.norm(root, axis=2))
                unit = root / np.maximum(sds[-1], 1e-300)[..., None]
                correlations += [
                    (unit[:, first] * unit[:, second]).sum(axis=1) for first, second in term.grouping.pairs
                ]
            draws |= {f"{predictor.prefix}group_sd": np.hstack(sds)} if sds else {}
            draws |= {f"{predictor.prefix}group_corr": np.column_stack(correlations)} if correlations else {}
        return draws

    def build_draws(self, points: Array, effects: Array, rng: np.random.Generator | None = None) -> Draws:
        """Return every variable. ``rng`` draws the effects of a new level, which are otherwise 0."""
        dense, by_level = np.hsplit(effects, [len(self.prior.layout.block_of)])
        draws = self.build_hyperparameter_draws(points) | {"_effects": dense}
        roots = self.prior.build_level_roots(points)
        for predictor, effect_map in zip(self.predictors, self.effect_maps, strict=True):
            prefix, design, weights = predictor.prefix, predictor.design, effect_map.centre + dense @ effect_map.dense.T
            if predictor.parameter:
                weights += np.outer(
                    points[:, self.prior.space.get_index(predictor.parameter)], require_not_none(design.constant)
                )
                values, terms = self.prior.space.split(points), self.prior.dense_terms
                weights += sum(term.compute_weights(values) for term in terms if term.predictor_name == predictor.name)
            coef, process_coef = np.hsplit(design.to_coef(weights.T).T, [design.coef_width])
            draws |= {f"_{prefix}weights": weights, f"{prefix}coef": coef}
            draws |= {f"{prefix}gp_coef": process_coef} if design.processes else {}
            if predictor.groupings:
                draws[f"{prefix}group_effect"] = (effect_map.groups @ by_level.T).T
                new_effects = [_sample_level(root, rng) for _, root in self._list_group_terms(predictor, roots)]
                draws[f"_{prefix}new_effects"] = np.hstack(new_effects)
        if self.ancillary_map:
            draws["_ancillary"] = self.ancillary_map.centre + dense @ self.ancillary_map.dense.T
        if isinstance(self.likelihood, Reparameterised):
            coefs = [draws.pop(f"{predictor.prefix}coef") for predictor in self.predictors]
            draws |= self.likelihood.build_variables(coefs, draws.get("_ancillary"))
        return draws

    def solve_dense_effects(self, draws: Draws) -> Array:
        """Return the effects that give every predictor's working weights."""
        targets = []
        for predictor, effect_map in zip(self.predictors, self.effect_maps, strict=True):
            targets.append(draws[f"_{predictor.prefix}weights"] - effect_map.centre)
            if predictor.parameter:
                targets[-1] -= draws[DRAW_PREFIX + predictor.parameter] * require_not_none(predictor.design.constant)
        effect_maps = list(self.effect_maps)
        if self.ancillary_map:
            effect_maps.append(self.ancillary_map)
            targets.append(draws["_ancillary"] - self.ancillary_map.centre)
        directions = np.vstack([effect_map.dense for effect_map in effect_maps])
        row_norms = compute_column_norms(directions.T)
        norms = compute_column_norms(directions / row_norms[:, None])
        return np.linalg.lstsq(directions / row_norms[:, None] / norms, (np.hstack(targets) / row_norms).T)[0].T / norms

    def extract_effects(self, draws: Draws) -> Array:
        """Invert ``build_draws``."""
        parts = [draws["_effects"] if "_effects" in draws else self.solve_dense_effects(draws)]
        prefixes = [predictor.prefix for predictor in self.predictors if predictor.groupings]
        written = np.hstack([parts[0][:, :0], *(draws[f"{prefix}group_effect"] for prefix in prefixes)])
        for term in self.prior.group_terms:
            term_effects, written = np.hsplit(written, [term.grouping.size])
            parts.append(
                np.linalg.solve(term.standardiser, term_effects.reshape(-1, term.shape[1]).T).T.reshape(
                    term_effects.shape
                )
            )
        return np.hstack(parts)


def _sample_level(roots: Array, rng: np.random.Generator | None) -> Array:
    standard = np.zeros(roots.shape[:2]) if rng is None else rng.normal(size=roots.shape[:2])
    return np.einsum("nij,nj->ni", roots, standard)


def _locate_terms(predictor: LinearPredictor) -> tuple[list[DenseTerm], Array]:
    """Return the predictor's terms, stated relative to its intercept, and its working weights at the prior's mean."""
    terms, design = build_dense_terms(predictor), predictor.design
    centre = np.zeros(design.width) + sum(term.centre for term in terms)
    if predictor.parameter:
        return [centre_term(term, predictor, design.means) for term in terms], centre
    intercept, *others = terms
    if not intercept.directions.any():
        return terms, centre
    level, sd = require_not_none(require_not_none(predictor.intercept).mean_and_sd)
    functional = _get_intercept_functional(predictor, sd)
    centre += intercept.directions[:, 0] * (level - functional @ centre)
    return [intercept, *(centre_term(term, predictor, functional) for term in others)], centre


def centre_term[Term: DenseTerm](term: Term, predictor: LinearPredictor, functional: Array) -> Term:
    """Subtract a constant from each direction, so that ``functional`` of the working weights is the intercept alone."""
    shifts = np.outer(require_not_none(predictor.design.constant), functional @ term.directions)
    return replace(term, directions=term.directions - shifts)


def _get_intercept_functional(predictor: LinearPredictor, sd: float) -> Array:
    """Return what the intercept's prior is about, as a linear function of the working weights."""
    design, prior = predictor.design, predictor.prior
    if require_not_none(predictor.intercept).at_means or (sd == FLAT_SD and (prior is None or prior.standardises)):
        return design.means
    if sd == FLAT_SD:
        return np.eye(design.width)[0]  # a flat intercept absorbs any level, and this choice keeps the digits
    return design.to_coef(np.eye(design.width))[0]


def _equilibrate_flat_terms(
    intercept: DenseTerm, fixed: FixedTerms, predictor: LinearPredictor, root: Array
) -> tuple[FixedTerms, float]:
    """A flat prior is flat in any basis, so use the well-conditioned working one. Also return the log Jacobian."""
    design, directions = predictor.design, fixed.directions
    has_intercept, is_intercept_flat = bool(intercept.directions.any()), intercept.blocks[0].local_scale == FLAT_SD
    if not has_intercept or is_intercept_flat:
        directions = np.eye(design.width, directions.shape[1], -has_intercept)
    norms = compute_column_norms(root @ directions)
    flat_directions = np.hstack([intercept.directions] * is_intercept_flat + [directions / norms])
    _require_full_rank(root @ flat_directions, design.labels[: design.term_width])
    declared = replace(fixed.declared, root=np.diag(1 / norms))
    return replace(fixed, directions=directions / norms, declared=declared), -np.log(norms).sum()


def _require_full_rank(columns: Array, labels: list[str]) -> None:
    equilibrated, count = columns / compute_column_norms(columns), columns.shape[1]
    if not count or (len(columns) >= count and np.linalg.svd(equilibrated, compute_uv=False)[-1] > RANK_TOLERANCE):
        return
    pivots = np.append(np.abs(np.diag(np.linalg.qr(equilibrated, mode="r"))), np.zeros(count))[:count]
    label = labels[len(labels) - count + int(np.argmax(pivots <= max(pivots.min(), 1e3 * RANK_TOLERANCE)))]
    raise ModelError(
        f"Under Flat() the rows must determine every coefficient, but {label} is constant, repeats the "
        "columns before it, or lacks rows. Remove it, or use a proper prior such as the default."
    )
