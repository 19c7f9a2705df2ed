"""Build a job that compares an mmlppl model with the same model in hand-written PyMC."""

from functools import cache

from harness import Job

SAMPLING = {"draws": 1000, "chains": 4, "progressbar": False, "random_seed": 1}
ADAPTATIONS = ("diag", "low_rank")


def compute_min_ess(posterior):
    """The smallest bulk ESS over every entry of every variable."""
    return compute_min_array_ess(*(variable.values for variable in posterior.data_vars.values()))


def compute_min_array_ess(*arrays):
    """Each array has shape (chain, draw, ...). Constant entries, such as a factor's zeros, are ignored."""
    from arviz_stats.base import array_stats

    series = (array.reshape(*array.shape[:2], -1) for array in arrays)
    non_constant = (array[..., array.std(axis=(0, 1)) > 0] for array in series)
    return float(min(array_stats.ess(array, chain_axis=0, draw_axis=1).min() for array in non_constant if array.size))


def make_package_work(declare, judge=compute_min_ess, method="mcmc"):
    """Quadrature and importance sampling report their weights' ESS, and their time includes the evidence."""

    def work(data):
        import mmlppl as mp

        fit = mp.fit(declare(mp), data, method, draws=SAMPLING["draws"], seed=1)
        if fit.method != "mcmc":
            fit.evidence()
            return lambda: fit.posterior.exact.effective_size
        return judge and (lambda: judge(fit.idata["posterior"]))

    return work


def make_default_pymc_work(build, judge=compute_min_ess):
    def work(data):
        import pymc as pm

        posterior = pm.sample(model=build(data), nuts_sampler="nutpie", **SAMPLING)["posterior"]
        return judge and (lambda: judge(posterior))

    return work


def job_beside_pymc(
    title, data, declare, build, *, judge=compute_min_ess, ours=None, others=None, only_tuned=False, peer_chains=4
):
    """``data()`` gives a tuple of one table, ``declare(mp)`` our model, and ``build(table)`` a ``pm.Model``.

    ``judge(posterior)`` gives the peer's minimum ESS; with None, seconds alone are compared. ``ours`` has any options
    for ``make_package_work``, and ``others`` more peers, by name. A slow peer that mixes well can run one chain,
    which does not change its ESS per second.
    """

    @cache
    def compile_model():
        import nutpie

        return nutpie.compile_pymc_model(build(*data()))

    def make_tuned_work(adaptation):
        def work(_):
            import nutpie

            options = {"draws": SAMPLING["draws"], "chains": peer_chains, "seed": 1}
            posterior = nutpie.sample(compile_model(), adaptation=adaptation, progress_bar=False, **options)[
                "posterior"
            ]
            return judge and (lambda: judge(posterior))

        work.prepare = compile_model
        return work

    peers = {"PyMC": None if only_tuned else make_default_pymc_work(build, judge), **(others or {})}
    tuned_variants = {adaptation: make_tuned_work(adaptation) for adaptation in ADAPTATIONS}
    work = make_package_work(declare, **{"judge": judge and compute_min_ess, **(ours or {})})
    return Job(title, data, work, peers, 1 if judge else 5, not only_tuned, {"PyMC": tuned_variants})
