"""Monte Carlo bounds, and the methods that several suites run over."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import c2st_jax as cj
from c2st_jax.core.fields import field_values, with_fields
from c2st_jax.engine import numpy_runner
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.reports import join_trials

# The chance that a correct implementation fails one statistical test, however many checks it makes.
RISK = 1e-3

RANK_TESTS = ("ks", "kuiper", "mann_whitney")
UNIVARIATE = (*RANK_TESTS, "welch", "anderson_darling", "cramer_von_mises", "zhang")
MULTIVARIATE = tuple(name for name in cj.methods.NAMES if name not in UNIVARIATE)
# c2st_score and the grid variants share all their code with another name.
DISTINCT = tuple(name for name in cj.methods.NAMES if name not in ("c2st_score", "me_grid", "scf_grid"))
MODERN = cj.methods.MODERN
# The modern tests share most of their code, so the checks that compile each method leave them to the slow suite.
CLASSIC = tuple(name for name in DISTINCT if name not in MODERN)
FOR_EVERY_DESIGN = ["auto", "c2st_nn", "c2st_score", "c2st_knn", "mmd_quadratic", "hotelling", "energy", "c2st_trees"]
FOR_EVERY_DESIGN += [name for name in MODERN if cj.methods.by_name(name).schemes == cj.kit.ALL_SCHEMES]


def quick_only(names, quick, costly=()):
    """Parameters of which the rest are left to the slow suite, or to the costly one."""
    return [
        name if name in quick else pytest.param(name, marks=pytest.mark.costly if name in costly else pytest.mark.slow)
        for name in names
    ]


def compiling():
    """Within this block a single call is compiled, however small it is."""
    return mock.patch.object(numpy_runner, "numpy_load", return_value=np.inf)


def run_chunk_on_numpy(job, cells, chunking, device):
    """A stand-in for `Job._run`, with the same draws and keys."""
    problem_keys, keys = job._keys(cells)
    xs, ys = job.source.pairs(cells, problem_keys, chunking.size, device)
    trials = zip(cells.settings, xs, ys, keys, strict=True)
    results = [numpy_runner.run_trial(job.tasks[i], x, y, job.shapes[i], key, job.report) for i, x, y, key in trials]
    return job._with_times(join_trials(results), np.zeros(len(results)))


def most_rejections(trials, rate, checks=1):
    return stats.binom.isf(RISK / checks, trials, rate)


def fewest_rejections(trials, rate, checks=1):
    return stats.binom.ppf(RISK / checks, trials, rate)


def holds_level(pvalues, checks=1):
    """At 0.05 and 0.01, with no failed trial. `checks` is the number of such calls to correct for."""
    pvalues = np.asarray(pvalues)
    within = ((pvalues <= alpha).sum() <= most_rejections(len(pvalues), alpha, 2 * checks) for alpha in (0.05, 0.01))
    return all(within) and not np.isnan(pvalues).any()


def null_laws(d):
    """Law 0 is Gaussian, 1 lognormal, and 2 binary with 5% ones."""

    def sample(key, n, m, law):
        z = jax.random.normal(key, (n + m, d))
        rows = jnp.select([law == 0, law == 1], [z, jnp.exp(z)], z > 1.645)
        return rows[:n], rows[n:]

    return cj.problems.JaxSampler(sample, {"law": 0.0})


def features_for(name):
    return 1 if name in UNIVARIATE else 2


def short(name):
    """Training amplifies rounding, so comparisons use a few steps."""
    method, steps = cj.methods.by_name(name), {"epochs": 2, "steps": 3}
    return with_fields(method, {field: value for field, value in steps.items() if field_values(method).get(field)})


def study(problem, methods, **options):
    return cj.power(problem, methods, **{"rng": 1, "progress": False} | options)


def count_trials(monkeypatch, interrupt_after=None):
    """A list that gains the size of each chunk run. Ctrl-C comes once, after that many trials."""
    counts, run = [], Job._run

    def counted(job, cells, *arguments):
        nonlocal interrupt_after
        if interrupt_after is not None and sum(counts) >= interrupt_after:
            interrupt_after = None
            raise KeyboardInterrupt
        counts.append(len(cells.trials))
        return run(job, cells, *arguments)

    monkeypatch.setattr(Job, "_run", counted)
    return counts


def shifted_pair(rng, name, shift=0.0):
    """60 and 50 rows."""
    d = features_for(name)
    return rng.normal(size=(60, d)), rng.normal(size=(50, d)) + shift
