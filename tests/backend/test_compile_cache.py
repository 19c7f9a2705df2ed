"""Compiled code is reused exactly when it is the code that would be compiled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import mmlppl as mp
from mmlppl.backend import compiling, store
from mmlppl.backend.density import Density
from mmlppl.backend.forms import FastForm, Graph
from mmlppl.backend.preconditioning import AffineMap
from mmlppl.backend.sampling import compute_effective_sizes, split_by_chain
from mmlppl.backend.textbook import TextbookDensity

PACKAGE_DIRECTORY = Path(mp.__file__).parent
FIT_SCRIPT = """
import sys
import mmlppl as mp
from mmlppl.backend import compiling
compile_code, calls = compiling._compile_code, []
compiling._compile_code = lambda graph: calls.append(graph) or compile_code(graph)
fit = mp.fit({model}, dict(y=[0, 1, 1, 1, 1]), method="mcmc")
print(fit.evidence().log, len(calls), "pymc" in sys.modules)
"""
EXPECTED_LOG_EVIDENCE = -5 * np.log(2)  # five tosses of a fair coin


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    compiling.import_native()  # the driver goes to the default directory
    monkeypatch.setenv("MMLPPL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "_code_by_key", {})
    return tmp_path / "cache"


def create_gaussian_density(cache_key="gaussian"):
    def build_terms(point, *unused):
        return -((point / 2) ** 2).sum() / 2 - np.log(2 * np.pi) / 2, 0 * point[0], point

    return Density.from_form(
        FastForm(Graph(build_terms, cache_key), np.empty(0), 1, lambda rng: rng.normal(size=1), dict)
    )


def assert_is_gaussian(density):
    points = np.array([[0.3], [-1.7]])
    assert density(points) == pytest.approx(stats.norm.logpdf(points[:, 0] / 2))


def get_cache_key(pymc_model):
    textbook = TextbookDensity(pymc_model, [])
    return textbook.create_form(AffineMap(textbook.initial_point, np.eye(textbook.location_count))).graph.cache_key


def test_textbook_key_ignores_the_data_and_the_resolved_defaults(data):
    model = mp.Regression("y ~ x + (z | g)", family="student_t")
    keys = {get_cache_key(model.to_pymc(table)) for table in (data, data[1:], data.assign(y=3.7 * data.y))}
    assert len(keys) == 1 and None not in keys


def test_textbook_key_follows_operations_constants_and_shapes():
    def create_model(link=pt.exp, sd=1.0, size=2):
        with pm.Model() as model:
            pm.Normal("y", link(pm.Normal("mean", size=size)), sd, observed=np.ones(size))
        return model

    variants = [{}, {"link": pt.sin}, {"sd": 2.0}, {"size": 3}, {"link": pt.cumsum}, {"link": pt.cumprod}]
    assert len({get_cache_key(create_model(**variant)) for variant in variants} - {None}) == len(variants)
    assert get_cache_key(create_model(pytensor.wrap_py([pt.dvector], [pt.dvector])(np.exp))) is None


def test_equal_keys_share_code_and_no_key_is_not_cached(cache_directory):
    first, second, unkeyed = create_gaussian_density(), create_gaussian_density(), create_gaussian_density(None)
    assert first._compiled.code is second._compiled.code is not unkeyed._compiled.code
    assert len(list(cache_directory.iterdir())) == 1


def test_damaged_entry_is_replaced(cache_directory):
    create_gaussian_density()
    (path,) = cache_directory.iterdir()
    content = path.read_bytes()
    for damaged in (b"", content[:1000], content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]):
        path.write_bytes(damaged)
        assert store.read_entry(path.stem) is None
    compiling._code_by_key.clear()
    assert_is_gaussian(create_gaussian_density())
    assert store.read_entry(path.stem)


def test_unwritable_cache_directory_is_not_an_error(cache_directory):
    cache_directory.write_text("A file has the directory's path.")
    assert_is_gaussian(create_gaussian_density())


def test_cache_evicts_the_least_recently_used_entry(cache_directory, monkeypatch):
    monkeypatch.setattr(store, "MAX_ENTRY_COUNT", 2)
    for age, key in enumerate("ab"):
        store.write_entry(key, b"code")
        os.utime(next(cache_directory.glob(f"{key}.*")), (age, age))
    store.read_entry("a")
    store.write_entry("c", b"code")
    assert [store.read_entry(key) for key in "abc"] == [b"code", None, b"code"]


def start_fit_process(model, cache_directory, package_parent=PACKAGE_DIRECTORY.parent):
    environment = os.environ | {"MMLPPL_CACHE_DIR": str(cache_directory), "PYTHONPATH": str(package_parent)}
    command = [sys.executable, "-P", "-c", FIT_SCRIPT.format(model=model)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_processes_may_race_and_a_warm_cache_compiles_nothing(tmp_path):
    model = "mp.Logistic('y ~ 1', mp.Gaussian(sd=1e-6))"
    cold = [process.communicate() for process in [start_fit_process(model, tmp_path) for _ in range(2)]]
    warm = start_fit_process(model, tmp_path).communicate()
    log_evidences, compile_counts, _ = zip(*(output.split() for output, _ in [*cold, warm]), strict=True)
    assert float(log_evidences[0]) == pytest.approx(EXPECTED_LOG_EVIDENCE, abs=0.01) and len(set(log_evidences)) == 1
    assert "1" in compile_counts[:2] and compile_counts[2] == "0"


def test_fast_form_imports_no_pymc_and_is_recompiled_when_the_source_changes(tmp_path):
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "mmlppl")

    def run_fit():
        process = start_fit_process("mp.Regression('y ~ 1', noise=1)", tmp_path / "cache", tmp_path)
        return process.communicate()[0].split()[1:]

    assert [run_fit(), run_fit()] == [["1", "False"], ["0", "False"]]
    with (package_copy / "arrays.py").open("a") as source:
        source.write("EDITED = True\n")
    assert run_fit() == ["1", "False"]


EVALUATION_SCRIPT = """
import sys
import numpy as np
import mmlppl as mp
from mmlppl.backend.compiling import import_native
from mmlppl.backend.density import Density
import_native()
rng = np.random.default_rng(0)
data = dict(zip("xyz", rng.normal(size=(3, 30)))) | {"g": list("abcdef") * 5}
for code in sys.argv[1:]:
    form = eval(code).create_problem(data).build_fast_form()
    points = np.random.default_rng(1).normal(size=(50, form.n_dim))
    print(np.column_stack(Density.from_form(form).evaluate_with_gradient(points)).tolist())
"""


def test_densities_cached_by_different_processes_load_together_and_round_identically(tmp_path):
    """With one hash seed, numba would give the first two the same symbols. The third has callees too long to inline."""
    environment = os.environ | {"MMLPPL_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": "1"}

    def evaluate_models(*models):
        command = [sys.executable, "-c", EVALUATION_SCRIPT, *models]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    evaluate_models()  # caches the driver, so that the next two processes start alike
    models = (
        "mp.Regression('y ~ x + z', mp.Laplace(1))",
        "mp.PPCA(['x', 'y', 'z'], 1)",
        "mp.Regression('y ~ x + z + g')",
    )
    assert "".join(map(evaluate_models, models)) == evaluate_models(*models)


@pytest.mark.parametrize("changed", ["numba", "nutpie"])
def test_public_interface_is_the_fallback_when_private_names_change(changed, cache_directory, monkeypatch, request):
    from nutpie import _lib

    from mmlppl.backend import native

    if changed == "numba":
        monkeypatch.setattr(native, "load_driver", lambda: native.cpu_target.renamed)
        compiling.import_native.cache_clear()
        request.addfinalizer(compiling.import_native.cache_clear)
        with pytest.warns(UserWarning, match="public interface"):
            compiling.import_native()
    else:
        monkeypatch.delattr(_lib, "LogpFunc")
    density = create_gaussian_density()
    assert_is_gaussian(density)
    chains, repeated = (density.sample(500, 2, np.random.default_rng(0)) for _ in range(2))
    squares = split_by_chain(chains.flat**2, 2)
    assert abs(squares.mean() - 4) < 4 * squares.std() / np.sqrt(compute_effective_sizes(squares)[0])
    assert (chains.points == repeated.points).all()
