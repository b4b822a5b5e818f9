"""A statistic of several samples, from those of each sample against the rest."""

import dataclasses
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Batch
from c2st_jax.core.labels import AmongSeveral
from c2st_jax.core.loops import repeat

T = TypeVar("T")


def choosing(batch: Batch, sample: Array) -> Batch:
    assert isinstance(batch.rule, AmongSeveral)
    return dataclasses.replace(batch, rule=dataclasses.replace(batch.rule, chosen=sample))


def over_samples(batch: Batch, of_sample: Callable[[Array], T], combine: Callable[[T, T], T] | None = None) -> T:
    """The results for each sample's number, added up or else combined."""
    assert isinstance(batch.rule, AmongSeveral)
    traced_once = jax.jit(of_sample)

    def add(sample: Array, so_far: T) -> T:
        found = traced_once(sample)
        both = combine(so_far, found) if combine else jax.tree.map(operator.add, so_far, found)
        return jax.tree.map(lambda first, later: jnp.where(sample == 0, first, later), found, both)

    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), traced_once.eval_shape(jnp.int32(0)))
    return repeat(batch.rule.samples, add, blank)


def between_samples(batch: Batch, squared_distance: Callable[[Batch], T]) -> T:
    """Between the means of x and y. Of several samples, its mean from each row's sample to the pooled rows."""
    if not isinstance(batch.rule, AmongSeveral):
        return squared_distance(batch)

    def of_sample(sample: Array) -> T:
        chosen = choosing(batch, sample)
        strata = chosen.strata()
        weight = strata.x_shares[0] * strata.y_shares[0] ** 2
        return jax.tree.map(lambda value: jnp.where(weight > 0, weight * value, 0), squared_distance(chosen))

    return over_samples(batch, of_sample)
