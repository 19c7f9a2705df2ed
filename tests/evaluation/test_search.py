from itertools import product

import formulaic
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.optimize import minimize
from scipy.special import betaln, expit, logsumexp, softmax

import mmlppl as mp


def enumerate_subsets(data, terms, g, log_prior=lambda size: 0.0):
    """Return each valid subset's term mask, probability, coefficient moments, and prediction for the first row."""
    full, row_count, records = formulaic.model_matrix(" + ".join(terms), data), len(data), []
    column_indices = {str(term): indices for term, indices in full.model_spec.term_indices.items()}
    centred, y = (full - full.mean()).to_numpy(), (data.y - data.y.mean()).to_numpy()
    for inclusion in product([False, True], repeat=len(terms)):
        names = [term for term, is_included in zip(terms, inclusion, strict=True) if is_included]
        columns = [j for name in names for j in column_indices[name]]
        x = centred[:, columns]
        if any(part not in names for name in names for part in name.split(":")) or (
            columns and np.linalg.matrix_rank(x) < len(columns)
        ):
            continue
        cov = g / (1 + g) * np.linalg.inv(x.T @ x)
        marginal = np.eye(row_count) + (1 + g) * x @ cov @ x.T
        squares = y @ np.linalg.solve(marginal, y)
        log_weight = -np.linalg.slogdet(marginal)[1] / 2 - (row_count - 1) / 2 * np.log(squares) + log_prior(len(names))
        mean, variance = np.zeros((2, full.shape[1]))
        mean[columns], variance[columns] = cov @ x.T @ y, np.diag(cov) * squares / (row_count - 3)
        scale = np.sqrt(squares / (row_count - 1) * (1 + 1 / row_count + x[0] @ cov @ x[0]))
        records.append(
            (inclusion, log_weight, mean, variance, stats.t(row_count - 1, data.y.mean() + centred[0] @ mean, scale))
        )
    inclusion, log_weights, means, variances, predictions = zip(*records, strict=True)
    return np.array(inclusion), softmax(log_weights), np.array(means), np.array(variances), predictions


@pytest.mark.parametrize(
    ("terms", "g", "prior"),
    [
        (["x", "g", "z", "x:g"], None, "uniform"),
        (["x", "I(x ** 2)", "poly(z, 2)"], 5, mp.Beta(1, 3)),
        (["x", "same", "twice", "z"], None, "uniform"),
    ],
)
def test_search_matches_brute_force(data, terms, g, prior):
    data = data.assign(twice=2 * data.x + 1, same=3.0)
    search = mp.search(f"y ~ {' + '.join(terms)}", data, g, model_prior=prior)
    log_prior = lambda size: betaln(1 + size, 3 + len(terms) - size) * (prior != "uniform")
    inclusion, probabilities, means, variances, predictions = enumerate_subsets(data, terms, g or 23, log_prior)
    assert search.inclusion.to_dict() == approx(dict(zip(terms, probabilities @ inclusion, strict=True)), abs=1e-10)
    assert search.table["probability"].to_numpy() == approx(np.sort(probabilities)[::-1], abs=1e-10)
    assert search.coef["mean"].to_numpy()[1:] == approx((probabilities @ means)[1:], abs=1e-9)
    assert search.coef["sd"].to_numpy()[1:] ** 2 == approx(
        (probabilities @ (variances + means**2) - (probabilities @ means) ** 2)[1:], abs=1e-9
    )
    actual, centres = search.predict(data[:1]), np.array([prediction.mean() for prediction in predictions])
    assert actual.mean == approx(probabilities @ centres)
    assert actual.sd**2 == approx(
        probabilities @ [prediction.var() for prediction in predictions] + probabilities @ (centres - actual.mean) ** 2
    )
    assert actual.logpdf(9.0) == approx(
        logsumexp([prediction.logpdf(9) for prediction in predictions], b=probabilities)
    )
    assert probabilities @ [prediction.cdf(actual.interval(0.9).upper[0]) for prediction in predictions] == approx(0.95)


def test_many_terms_in_blocks_and_more_terms_than_rows():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 18))).add_prefix("v")
    search, reversed_search = (mp.search("v0 ~ .", table) for table in (frame, frame.iloc[:, ::-1]))
    assert search.n_subsets == sum(stats.binom(17, 0.5).pmf(range(12)) * 2**17).round()
    assert search.inclusion.to_dict() == approx(reversed_search.inclusion.to_dict(), abs=1e-9)
    assert search.predict(frame[:2]).interval().lower == approx(
        reversed_search.predict(frame[:2]).interval().lower, abs=0.05
    )


def test_term_limit_raises_and_results_render(data, tmp_path):
    with pytest.raises(mp.ModelError, match="25 terms; search takes at most 24"):
        mp.search("v0 ~ .", pd.DataFrame(np.eye(26)).add_prefix("v"))
    search = mp.search("y ~ .", data)
    search.report(tmp_path / "search.html")
    assert search.verdict[0] in (tmp_path / "search.html").read_text() and search.plot().axes[0].has_data()


def test_us_crime(reference, expected):
    crime, reference_results = reference("uscrime.csv"), expected["uscrime"]["recomputed"]
    search = mp.search("y ~ .", np.log(crime.drop(columns="So")).assign(So=crime.So))
    assert search.inclusion.to_dict() == approx(reference_results["R_BMS"]["pip"], abs=1e-9)
    assert search.coef["mean"][1:].to_dict() == approx(reference_results["R_BMS"]["posterior_mean"], abs=1e-9)
    assert search.coef["sd"][1:].to_dict() == approx(reference_results["R_BMS"]["posterior_sd"], abs=1e-9)
    assert search.table["log_bayes_factor_null"].iloc[0] == approx(24.55727885421397, abs=1e-9)


def integrate_on_grid(columns, y, family):
    """Return the log evidence by grid quadrature and the slopes at the mode, for a g-prior and a flat intercept."""
    centred, width = columns - columns.mean(axis=0), columns.shape[1]
    information = y.mean() * (1 - y.mean()) if family == "bernoulli" else y.mean()
    covariance = len(y) / information * np.linalg.inv(centred.T @ centred)

    def compute_log_joint(points):
        linear = points[0] + centred @ points[1:]
        distribution = stats.bernoulli(expit(linear)) if family == "bernoulli" else stats.poisson(np.exp(linear))
        log_prior = stats.multivariate_normal(cov=covariance).logpdf(points[1:].T) if width else 0
        return distribution.logpmf(y[:, None]).sum(axis=0) + log_prior

    axis, step = np.linspace(-2, 2.5, 61, retstep=True)
    log_densities = compute_log_joint(np.reshape(np.meshgrid(*[axis] * (width + 1)), (width + 1, -1)))
    mode = minimize(lambda point: -compute_log_joint(point[:, None])[0], np.zeros(width + 1)).x
    return logsumexp(log_densities) + (width + 1) * np.log(step), mode[1:]


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_a_generalised_search_matches_quadrature(family):
    rng = np.random.default_rng(4)
    data = pd.DataFrame(rng.normal(2, 1.3, (80, 2)) @ [[1, 0.4], [0, 1]], columns=["a", "b"])
    linear = (0.5 if family == "bernoulli" else 0.2) * (data.a - 2) + 0.2
    y = rng.poisson(np.exp(linear)) if family == "poisson" else 1 * (rng.logistic(size=80) < linear.to_numpy())
    subsets = {"1": [], "a": ["a"], "b": ["b"], "a + b": ["a", "b"]}
    exact = {name: integrate_on_grid(data[terms].to_numpy(), y, family) for name, terms in subsets.items()}
    log_evidences = pd.Series({name: log for name, (log, _) in exact.items()})
    probabilities = pd.Series(softmax(log_evidences), log_evidences.index)

    search = mp.search("y ~ a + b", data.assign(y=y), family=family)
    errors = search.table["log_bayes_factor_null"] - (log_evidences - log_evidences["1"])
    assert errors.abs().max() < 2 * search.error + 0.005 < 0.2
    assert search.table["probability"].to_dict() == approx(probabilities.to_dict(), abs=0.01)
    averaged_mode = sum(probabilities[name] * exact[name][1][0] for name in ("a", "a + b"))
    assert search.coef.at["a", "mean"] == approx(averaged_mode, abs=0.02 * search.coef.at["a", "sd"])
