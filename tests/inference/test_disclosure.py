"""A saved fit has no rows without ``include_data``. A corrupt file raises, and an unconverged fit warns."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pytest import approx

import mmlppl as mp

ROW_COUNT = 53
_rng = np.random.default_rng(5)
TABLE = pd.DataFrame({"x": _rng.normal(size=ROW_COUNT), "z": _rng.normal(np.resize([0, 6], ROW_COUNT))})
TABLE = TABLE.assign(g=np.resize(list("abcd"), ROW_COUNT), y=np.exp(_rng.normal(TABLE.x)), name="Unused")
TABLE = TABLE.assign(hit=(TABLE.y > 1.5) ^ (_rng.random(ROW_COUNT) < 0.2)).rename(index="SUBJECT{}".format)
CASES = [
    (mp.Regression("log(y) ~ x"), "auto"),
    (mp.Regression("log(y) ~ x"), "mcmc"),
    (mp.Regression("y ~ x + z + (1 | g)"), "auto"),
    (mp.Regression("log(y) + z ~ x + g"), "auto"),
    (mp.Logistic("hit ~ x + g"), "auto"),
    (mp.Proportion("hit"), "auto"),
    (mp.Mixture("z", 2), "auto"),
]


def save_and_load(fit, path, **options):
    fit.save(path, **options)
    return mp.load(path)


def read_arrays(path):
    return [array.values for node in xr.load_datatree(path).subtree for array in node.data_vars.values()]


@pytest.mark.parametrize(("model", "method"), CASES, ids=repr)
def test_default_file_has_no_rows_and_data_restores_the_scores(model, method, tmp_path):
    fit = mp.fit(model, TABLE, method)
    loaded = save_and_load(fit, path := tmp_path / "fit.nc")
    assert not any(ROW_COUNT in array.shape for array in read_arrays(path)) and b"SUBJECT" not in path.read_bytes()
    assert (loaded.n_rows, loaded.evidence().log) == approx((ROW_COUNT, fit.evidence().log))
    assert (loaded.loo().elpd, loaded.loo().se, loaded.waic().p) == approx((fit.loo().elpd, fit.loo().se, fit.waic().p))
    assert "elpd_loo" in repr(loaded.loo()) and loaded.effective_parameters == approx(fit.effective_parameters)

    TABLE[::-1].to_csv(tmp_path / "reversed.csv", index=False)
    scores = mp.compare({"saved": loaded}, tmp_path / "reversed.csv").pointwise["saved"]
    assert scores[::-1].to_numpy() == approx(fit.loo().elpd_i.values, abs=0.01)
    with pytest.raises(mp.DataError, match="'saved'.*fingerprints differ"):
        mp.compare({"saved": loaded}, TABLE.assign(x=TABLE.x.shift(fill_value=0), z=-TABLE.z, hit=~TABLE.hit))


def test_loaded_fits_compare_by_totals_without_data(tmp_path):
    fits = {formula: mp.fit(mp.Regression(formula), TABLE) for formula in ("log(y) ~ x", "y ~ x", "z ~ x")}
    first, second, other = (save_and_load(fit, tmp_path / "fit.nc") for fit in fits.values())
    comparison, expected = mp.compare([first, second]), mp.compare(list(fits.values())[:2])
    columns = ["elpd_loo", "elpd_diff", "elpd_waic_diff", "log_bayes_factor", "aic"]
    pd.testing.assert_frame_equal(comparison.table[columns], expected.table[columns])
    assert np.isnan(comparison.table["elpd_diff_se"].iloc[1]) and "pass data" in repr(comparison)
    comparison.report(tmp_path / "report.html")
    with pytest.raises(mp.DataError, match="different values"):
        mp.compare([first, other])


def test_streamed_fit_checks_its_predictors_too(tmp_path):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    fit = mp.fit(mp.Regression("y ~ x"), mp.stream(path, block_rows=20))
    loaded = save_and_load(fit, tmp_path / "fit.nc")
    assert mp.compare([loaded], TABLE).table["elpd_loo"].item() == approx(fit.loo().elpd)
    with pytest.raises(mp.DataError, match="fingerprints differ"):
        mp.compare([loaded], TABLE.assign(x=TABLE.z))


@pytest.mark.parametrize("model", [mp.Regression("log(y) ~ x"), mp.Regression("log(y) + z ~ x"), mp.Proportion("hit")])
def test_update_of_a_loaded_fit_counts_the_omitted_rows(model, tmp_path):
    first = mp.fit(model, TABLE[:30])
    updated = save_and_load(save_and_load(first, tmp_path / "a.nc").update(TABLE[30:]), tmp_path / "b.nc")
    expected = mp.compare([first.model], TABLE).table.iloc[0]
    assert updated.n_rows == ROW_COUNT and updated.evidence().log == approx(expected["log_evidence"])
    assert mp.compare([updated]).table["aic"].item() == approx(expected["aic"])
    assert mp.compare([updated], TABLE).table["elpd_loo"].item() == approx(expected["elpd_loo"])


@pytest.mark.parametrize(("model", "method"), CASES, ids=repr)
def test_include_data_restores_every_method(model, method, tmp_path):
    fit = mp.fit(model, TABLE.drop(columns="name"), method)
    loaded = save_and_load(fit, tmp_path / "fit.nc", include_data=True)
    pd.testing.assert_frame_equal(loaded.predict().to_frame(), fit.predict().to_frame())
    pd.testing.assert_frame_equal(loaded.simulate(), fit.simulate(), check_dtype=False, check_categorical=False)
    assert loaded.loo().elpd_i.values == approx(fit.loo().elpd_i.values) and loaded.fingerprint == fit.fingerprint
    assert loaded.update(TABLE[:8]).n_rows == ROW_COUNT + 8 and loaded.critique().verdict == fit.critique().verdict
    if isinstance(model, mp.Regression):
        pd.testing.assert_frame_equal(loaded.slope("x").table, fit.slope("x").table)
    loaded.report(tmp_path / "report.html")


def test_include_data_preserves_labels_and_omits_unused_columns(tmp_path):
    TABLE.assign(g=np.resize(["1.1", "1.10", "07"], ROW_COUNT)).to_csv(path := tmp_path / "table.csv", index=False)
    fit = mp.fit(mp.Regression("y ~ C(g)"), path)
    loaded = save_and_load(fit, tmp_path / "fit.nc", include_data=True)
    assert loaded.predict().mean == approx(fit.predict().mean) and loaded.describe_rows([3]) == fit.describe_rows([3])
    assert b"Unused" not in (tmp_path / "fit.nc").read_bytes()


@pytest.mark.parametrize(
    ("formula", "row_count"), [("y ~ x + g", ROW_COUNT), ("y ~ x + (1 | g)", ROW_COUNT), ("y ~ x + z", 3)]
)
def test_sufficient_statistics_that_disclose_a_row_are_not_saved(formula, row_count, tmp_path):
    """The last row is the only one in its level, or the row count equals the column count."""
    table = TABLE.assign(g=[*TABLE.g[:-1], "single"])[:row_count]
    fit = mp.fit(mp.Regression(formula, mp.Gaussian(sd=3), noise=1), table)
    loaded = save_and_load(fit, path := tmp_path / "fit.nc")
    assert all(
        array.ndim == 1 or 1000 in array.shape or 4000 in array.shape or array.size < 2 for array in read_arrays(path)
    )
    assert "saved as draws" in repr(loaded) and loaded.method == "exact" and loaded.evidence() == fit.evidence()
    pd.testing.assert_frame_equal(save_and_load(loaded, path).summary(), fit.summary())
    expected = fit.predict()
    assert (np.abs(loaded.predict(table).mean - expected.mean) < 4 * expected.epistemic_sd / np.sqrt(4000)).all()
    assert mp.compare([loaded], table).table["elpd_loo"].item() == approx(fit.loo().elpd)
    assert save_and_load(fit, path, include_data=True).predict().mean == approx(expected.mean, rel=1e-12)


def build_visits():
    """30 ids by 3 visits. Site c has one woman, and ward 0 has two rows. Only id 0 changes arm."""
    rng, index = np.random.default_rng(0), np.arange(90)
    table = pd.DataFrame({"id": index // 3, "visit": np.resize(list("uvw"), 90), "day": index % 3})
    table = table.assign(site=np.repeat(list("abc"), 30), female=((index % 2 == 0) & (index <= 60)).astype(int))
    table = table.assign(sex=np.where(table.female, "f", "m"), ward=np.where(index < 2, 0, 1 + index % 2))
    table = table.assign(smoker=rng.choice(["no", "yes"], 90), arm=np.where(index < 2, "old", "new"))
    table.loc[45:, "arm"] = "old"
    return table.assign(x=rng.normal(25, 3, 90), y=rng.normal(size=90), w=rng.uniform(1, 2, 90))


VISITS = build_visits()


def is_saved_as_draws(fit, directory):
    return "saved as draws" in repr(save_and_load(fit, directory / "fit.nc"))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ visit * x + (1 | id)", True),  # the sum of x for one id at one visit
        ("y ~ visit * smoker + (1 | id)", True),
        ("y ~ poly(day, 2) * x + (1 | id)", True),  # three linear equations in an id's three values of x
        ("y ~ arm + (1 | id)", True),  # the sum over an arm, less the sums of the ids that are wholly in it
        ("y ~ sex * x + site", True),
        ("y ~ female * x + site", True),
        ("y ~ x + I(x**2) + C(ward)", True),  # two power sums of two values
        ("y ~ x + log(x) + C(ward)", True),
        ("y ~ rbf(x, 3) + C(ward)", True),
        ("y ~ x + C(ward)", False),
        ("y ~ sex + x + site", False),
        ("y ~ visit * x + site", False),
        ("y ~ visit + x + (1 | id)", False),
        ("y ~ day + (day | id)", False),
    ],
)
def test_products_of_columns_that_isolate_a_row_are_not_saved(formula, expected, tmp_path):
    model = mp.Regression(formula, mp.Gaussian(sd=3), noise=1, **({"group_sd": 1} if "|" in formula else {}))
    assert is_saved_as_draws(mp.fit(model, VISITS), tmp_path) == expected
    if "|" not in formula:
        VISITS.to_csv(path := tmp_path / "visits.csv", index=False)
        assert is_saved_as_draws(mp.fit(model, mp.stream(path, block_rows=40)), tmp_path) == expected


@pytest.mark.parametrize("formula", ["y ~ sex * site", "y ~ sex * x + site", "y ~ female * x + site"])
def test_update_of_a_loaded_fit_is_checked(formula, tmp_path):
    """Row 60 is the only woman at site c."""
    loaded = save_and_load(mp.fit(mp.Regression(formula, mp.Gaussian(sd=3)), VISITS.drop(60)), tmp_path / "first.nc")
    assert is_saved_as_draws(loaded.update(VISITS[60:61]), tmp_path)
    assert not is_saved_as_draws(loaded.update(VISITS[61:70].assign(sex="f", female=1)), tmp_path)


def test_sums_that_cannot_be_checked_are_saved_only_if_they_were_checked_before(tmp_path):
    loaded = save_and_load(mp.fit(mp.Regression("y ~ site", weights="w"), VISITS), tmp_path / "first.nc")
    assert not is_saved_as_draws(loaded, tmp_path) and is_saved_as_draws(loaded.update(VISITS[:9]), tmp_path)


@pytest.mark.parametrize(("formula", "expected"), [("y ~ g", True), ("y ~ x", False)])
def test_file_of_an_earlier_version_is_checked_when_saved_again(formula, expected, tmp_path, monkeypatch):
    """Versions 1 and 2 store the response and unchecked sums, but no table."""
    fit = mp.fit(mp.Regression(formula), TABLE.assign(g=[*TABLE.g[:-1], "single"]))
    monkeypatch.setattr("mmlppl.inference.persistence.saving.encode_table", lambda table: None)
    assert is_saved_as_draws(save_and_load(fit, tmp_path / "old.nc", include_data=True), tmp_path) == expected


def test_any_flipped_bit_raises(tmp_path):
    mp.fit(mp.Regression("y ~ x"), TABLE, draws=10).save(path := tmp_path / "fit.nc")
    content = path.read_bytes()
    for offset in [*np.linspace(0, len(content) - 1, 60, dtype=int), *range(len(content) - 50, len(content))]:
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(mp.DataError, match="damaged"):
            mp.load(path)


def test_every_use_of_an_unconverged_fit_warns(tmp_path):
    with warnings.catch_warnings(action="ignore", category=mp.SamplingWarning):
        fit = save_and_load(
            mp.fit(mp.Regression("y ~ x"), TABLE, "mcmc", draws=10), tmp_path / "fit.nc", include_data=True
        )
    for call in (
        lambda: mp.load(tmp_path / "fit.nc"),
        lambda: fit.slope("x"),
        lambda: fit.plot("posterior"),
        lambda: fit.export(tmp_path / "fit.csv"),
        lambda: mp.compare([fit]),
        *(fit.predict, fit.summary, fit.simulate, fit.r2, fit.waic),
    ):
        with pytest.warns(mp.SamplingWarning):
            call()


@pytest.mark.parametrize("model", [mp.Regression("y ~ x + g"), mp.Logistic("hit ~ x + g")], ids=repr)
def test_default_prior_is_saved_without_sums_that_isolate_a_row(model, tmp_path):
    table = TABLE.assign(g=["alone", *TABLE.g[1:]])
    fit = mp.fit(model, table)
    loaded = save_and_load(fit, tmp_path / "fit.nc")
    assert loaded.model.learnt.information_root is None and "_effects" not in loaded.posterior.draws
    assert "_effects" not in getattr(getattr(loaded.posterior, "exact", None), "nodes", {})
    assert mp.fit(loaded.model, table).evidence().log == approx(fit.evidence().log)
    assert save_and_load(mp.fit(model, TABLE), tmp_path / "fit.nc").model.learnt.information_root is not None
