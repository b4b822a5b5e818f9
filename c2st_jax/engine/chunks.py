"""The function that a job compiles: one task on a chunk of trials."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch
from c2st_jax.core.words import as_key
from c2st_jax.engine.reports import Report
from c2st_jax.engine.stacking import unflatten


@dataclasses.dataclass(frozen=True)
class ChunkFunction:
    """With the shapes of its arguments, this is all that a built-in's program depends on.

    `exact_counts` are compiled in for a user's own function. With `mixed`, the trials may differ in size.
    Otherwise they share their counts, and loops over rows stay scalar under vmap.
    """

    structure: Hashable
    width: int
    group: int
    report: Report
    exact_counts: tuple[int, int] | None
    mixed: bool

    def __call__(self, leaves: list[Array], keys: Array, rows: Array, counts: Array, real: Array) -> Any:
        """The outputs of a chunk, of which the first `real` trials are wanted."""
        size, width = len(keys), self.width

        def trial(leaves: list[Array], key: Array, rows: Array, own: Array) -> Any:
            batch = Batch(rows, self.exact_counts or tuple(own if self.mixed else counts[0]), self.group)
            return self.report.on_device(unflatten(self.structure, leaves).run(as_key(key), batch.with_rows(rows)))

        trials = leaves, keys, rows, counts
        if size == 1:
            return jax.tree.map(lambda a: jnp.asarray(a)[None], trial(*jax.tree.map(lambda a: a[0], trials)))
        if size == width:
            return jax.vmap(trial)(*trials)
        run, lanes = (jax.jit(jax.vmap(trial)), (width,)) if width > 1 else (jax.jit(trial), ())

        def unless_padding(part: tuple[Array, Any]) -> Any:
            first, arguments = part
            blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), run.eval_shape(*arguments))
            return lax.cond(first < real, lambda: run(*arguments), lambda: blank)

        parts = jax.tree.map(lambda a: a.reshape(size // width, *lanes, *a.shape[1:]), trials)
        outputs = lax.map(unless_padding, (jnp.arange(0, size, width), parts))
        return jax.tree.map(lambda a: a.reshape(size, *a.shape[1 + len(lanes) :]), outputs)
