"""What methods, problems and the engine share: fields, the batch, and the abstract classes."""

from c2st_jax.core.batch import Batch
from c2st_jax.core.fields import Rule, check_fields, field_values, pytree, static, suggest, traced, with_fields
from c2st_jax.core.method import AbstractLearner, AbstractMethod, Fit, Method, Outcome
from c2st_jax.core.problem import AbstractProblem, Problem
from c2st_jax.core.sizes import Count, Shape
from c2st_jax.core.task import Task

__all__ = [
    "AbstractLearner",
    "AbstractMethod",
    "AbstractProblem",
    "Batch",
    "Count",
    "Fit",
    "Method",
    "Outcome",
    "Problem",
    "Rule",
    "Shape",
    "Task",
    "check_fields",
    "field_values",
    "pytree",
    "static",
    "suggest",
    "traced",
    "with_fields",
]
