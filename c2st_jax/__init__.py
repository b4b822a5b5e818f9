"""Classifier and kernel two-sample tests in JAX, with power studies in seconds."""

from c2st_jax import kit, methods, problems, suites
from c2st_jax.apps.causal.direction import CauseEffectBatch, CauseEffectResult, cause_effect
from c2st_jax.apps.drift.checking import drift_report
from c2st_jax.apps.drift.report import DriftReport
from c2st_jax.apps.drift.total_variation import TotalVariation, total_variation
from c2st_jax.apps.monitor.monitor import Monitor, MonitorStatus
from c2st_jax.apps.posteriors import posterior_test
from c2st_jax.apps.ranking.models import rank_models
from c2st_jax.apps.ranking.result import Ranking
from c2st_jax.apps.sbibm import CrossValidatedAccuracy, sbibm_c2st
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import pytree, static, traced
from c2st_jax.core.method import AbstractLearner, AbstractMethod, Fit, Method, Outcome
from c2st_jax.core.problem import AbstractProblem, Problem
from c2st_jax.engine import patches as _patches
from c2st_jax.explain.explanation import Explanation
from c2st_jax.inference.batch import batch_test
from c2st_jax.inference.features import feature_tests
from c2st_jax.inference.independence import IndependenceResult, independence_test
from c2st_jax.inference.k_sample import KSampleResult, k_sample_test
from c2st_jax.inference.results import BatchResult, C2STResult, Result
from c2st_jax.inference.two_sample import c2st, two_sample_test
from c2st_jax.numerics.proportions import c2st_power
from c2st_jax.studies.effects import DetectableEffect, detectable_effect
from c2st_jax.studies.planning import SampleSize, sample_size
from c2st_jax.studies.power import power
from c2st_jax.studies.study import Study
from c2st_jax.suites.benchmark import Benchmark, benchmark

__version__ = "0.3.0"

__all__ = [
    "AbstractLearner",
    "AbstractMethod",
    "AbstractProblem",
    "Batch",
    "BatchResult",
    "Benchmark",
    "C2STResult",
    "CauseEffectBatch",
    "CauseEffectResult",
    "CrossValidatedAccuracy",
    "DetectableEffect",
    "DriftReport",
    "Explanation",
    "Fit",
    "IndependenceResult",
    "KSampleResult",
    "Method",
    "Monitor",
    "MonitorStatus",
    "Outcome",
    "Problem",
    "Ranking",
    "Result",
    "SampleSize",
    "Shape",
    "Study",
    "TotalVariation",
    "batch_test",
    "benchmark",
    "c2st",
    "c2st_power",
    "cause_effect",
    "detectable_effect",
    "drift_report",
    "feature_tests",
    "independence_test",
    "k_sample_test",
    "kit",
    "methods",
    "posterior_test",
    "power",
    "problems",
    "pytree",
    "rank_models",
    "sample_size",
    "sbibm_c2st",
    "static",
    "suites",
    "total_variation",
    "traced",
    "two_sample_test",
]

_patches.record_package()
