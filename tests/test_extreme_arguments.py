"""Arguments outside the usable range of double precision raise an error that names them."""

import pytest

import mmlppl as mp
from mmlppl.backend.sampling import Settings

CONSTRUCTORS = {
    "noise": lambda value: mp.Regression("y ~ x", noise=value),
    "group_sd": lambda value: mp.Regression("y ~ (1 | g)", group_sd=value),
    "HalfNormal's scale": mp.HalfNormal,
    "HalfStudentT's df": lambda value: mp.HalfStudentT(value, 1),
    "InverseGamma's scale": lambda value: mp.InverseGamma(2, value),
    "Gaussian's sd": lambda value: mp.Gaussian(sd=[1, value]),
    "Gaussian's cov": lambda value: mp.Gaussian(cov=[[1, 0], [0, value]]),
    "AtMeans's sd": lambda value: mp.AtMeans(0, value),
    "HeavyTailed's scale": lambda value: mp.HeavyTailed(scale=value),
    "Laplace's scale": mp.Laplace,
    "NormalGamma's precision": lambda value: mp.NormalGamma(0, value, 2, 2),
    "Beta's a": lambda value: mp.Beta(value, 1),
    "Dirichlet's concentration": mp.Dirichlet,
}


@pytest.mark.parametrize("value", [1e-300, 1e300])
@pytest.mark.parametrize("argument", CONSTRUCTORS)
def test_extreme_scale_is_rejected(argument, value):
    with pytest.raises(mp.ModelError, match=f"{argument} must be between .* Use a value in that range"):
        CONSTRUCTORS[argument](value)


def test_extreme_mean_is_rejected():
    with pytest.raises(mp.ModelError, match="Gaussian's mean must be within"):
        mp.Gaussian(-1e300, 1)


@pytest.mark.parametrize("unit", [1e-98, 1e98])
def test_default_priors_cover_the_range_of_the_data(data, unit):
    model = mp.Regression("y ~ x")
    actual = mp.fit(model, data.assign(y=data.y * unit)).summary()["mean"] / unit
    assert actual.tolist() == pytest.approx(mp.fit(model, data).summary()["mean"].tolist(), rel=1e-3)


@pytest.mark.parametrize(("parameter_count", "max_draws"), [(90, 250_000), (10**6, 1000)])
def test_memory_limit_error_states_max_draws(parameter_count, max_draws):
    Settings(draws=max_draws).require_memory_limit(parameter_count)
    with pytest.raises(mp.ModelError, match=f"too much memory.*Pass draws={max_draws} or less"):
        Settings(draws=max_draws + 1).require_memory_limit(parameter_count)


def test_loo_pit_needs_enough_draws(data):
    with pytest.raises(mp.ModelError, match="needs 25 draws.*not 10.*draws="):
        mp.fit(mp.Regression("y ~ x"), data, draws=10, chains=1).loo_pit()
