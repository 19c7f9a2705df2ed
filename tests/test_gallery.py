import runpy

import arviz_stats as az
import pytest
from conftest import ROOT
from scipy import stats

SEPARATELY_TESTED_MODELS = ("sprinkler", "expected_bayes_factor")


def run_model_script(name):
    return runpy.run_path(str(ROOT / "models" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in (ROOT / "models").glob("*.py")} - set(SEPARATELY_TESTED_MODELS))
)
def test_each_file_prints_a_passed_check_or_a_comparison(name, capsys):
    run_model_script(name)
    output = capsys.readouterr().out
    assert ("PASS" in output) if "Check of" in output else ("Evidence: " in output and "no Bayes" not in output)


def test_the_log_bayes_factor_averages_to_the_divergence():
    namespace = run_model_script("expected_bayes_factor")
    log_bayes_factors = namespace["log_bayes_factors"]()
    assert abs(log_bayes_factors.mean() - namespace["divergence"]()) < 3 * stats.sem(log_bayes_factors)


def test_explaining_away():
    namespace = run_model_script("sprinkler")
    assert namespace["rain_by_enumeration"](1) == pytest.approx(0.198 / 0.878)
    assert namespace["rain_by_enumeration"]() == pytest.approx(0.1854 / 0.395)
    draws = namespace["rain_by_pymc"]().astype(float)
    assert abs(draws.mean() - 0.1854 / 0.395) < 4 * az.mcse(draws)
