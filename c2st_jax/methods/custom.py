"""Methods from a user's code: `NumpyMethod` wraps a whole test in Python, and `PermutationTest` a statistic in JAX."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import CALLABLE, PARAMS, function_name, pytree, static, traced
from c2st_jax.core.loops import DRAWN_CELLS, map_draws
from c2st_jax.core.method import HostMethod, HostOutcome, Outcome
from c2st_jax.core.primitives import at
from c2st_jax.core.protocols import WrapsCode
from c2st_jax.core.random import subkeys
from c2st_jax.core.sizes import ceil_div, indices
from c2st_jax.kit.base import ResamplingMethod, outcome_of

# Rounding may lift a p-value this far above 1.
_ROUNDING = 1e-6
_DRAWS_A_BLOCK = 50


@dataclasses.dataclass(frozen=True)
class NumpyMethod(HostMethod, WrapsCode):
    """A test written in plain Python, such as SciPy's, as a method. In a study it sees the same draws as the others.

    Studies and batches run it in a process for each core. An exception makes a failed trial. With `paired=`, row i of
    x goes with row i of y, and the function must be a paired test, such as `ttest_rel`.

    Attributes:
        function: called as `function(x, y, **params)`, on NumPy arrays that are 1-D when there is one feature. It also
            gets a generator if it takes `rng`, or an integer if it takes `random_state`. It returns a p-value,
            (statistic, p-value), or an object with `pvalue`.
        params: further arguments of the function. `sweep=` can vary them by name.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> from scipy.stats import ks_2samp
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> method = cj.methods.NumpyMethod(ks_2samp, params={"alternative": "greater"})
        >>> cj.two_sample_test(x, y, method).pvalue < 1e-6
        True
    """

    schemes = ("independent", "pairs")

    function: Callable[..., object] = static(rule=CALLABLE)
    params: dict[str, object] | None = static(default=None, rule=PARAMS)

    @property
    def label(self) -> str:
        return function_name(self.function)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if (signature := _signature(self.function)) is not None:
            try:
                signature.bind("x", "y", **self._keywords(np.random.default_rng(0)))
            except TypeError as error:
                raise TypeError(f"NumpyMethod calls {self.label}(x, y, **params), which fails: {error}.") from None

    def _keywords(self, rng: np.random.Generator) -> dict[str, object]:
        given, signature = self.params or {}, _signature(self.function)
        if signature is None or given.keys() & {"rng", "random_state"}:
            return given
        unset = {name for name, p in signature.parameters.items() if p.default is None or p.default is p.empty}
        if "rng" in unset:
            return given | {"rng": rng}
        return given | {"random_state": int(rng.integers(2**31))} if "random_state" in unset else given

    def test_on_host(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray, shape: Shape) -> HostOutcome:
        if x.shape[1] == 1:
            x, y = x[:, 0], y[:, 0]
        return _as_outcome(self.function(x, y, **self._keywords(rng)))


def _signature(function: Callable[..., object]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # A compiled function may have none.
        return None


def _may_be_pvalues(pair: tuple[object, ...] | list[object]) -> bool:
    """A list of two numbers from 0 to 1 may hold two features' p-values, and not a statistic and its p-value."""
    first = np.asarray(pair[0])
    return isinstance(pair, list) and first.dtype.kind in "fiu" and not ((first < 0) | (first > 1 + _ROUNDING)).any()


def _as_outcome(returned: object) -> HostOutcome:
    statistic: object = np.nan
    if hasattr(returned, "pvalue"):
        statistic = getattr(returned, "statistic", getattr(returned, "stat", np.nan))
        pvalue = returned.pvalue
    elif isinstance(returned, tuple | list) and len(returned) == 2 and not _may_be_pvalues(returned):
        statistic, pvalue = returned
    else:
        pvalue = returned
    if np.ma.is_masked(pvalue):
        raise ValueError("The function's p-value is masked, so there is none.")
    pvalues = np.asarray(pvalue)
    if pvalues.dtype.kind not in "fiu" or (pvalues.size != 1 and isinstance(pvalue, tuple)):
        raise TypeError(
            f"The function returned {returned!r:.60}. Return a p-value, (statistic, p-value), or an object with pvalue."
        )
    if pvalues.size != 1:
        raise ValueError(
            f"The function returned {pvalues.size} p-values, as a test of one feature does when given several. "
            "Combine them into one, such as the smallest times their number, capped at 1. A statistic and its p-value "
            "go in a tuple."
        )
    if not 0 <= pvalues.item() <= 1 + _ROUNDING:
        raise ValueError(f"The function's p-value is {pvalues.item():.4g}. It must be from 0 to 1, and last in a pair.")
    # A float32 0.05 is a little above 0.05, and would not reject there.
    value = float(str(pvalues.reshape(())[()])) if pvalues.dtype == np.float32 else float(pvalues.item())
    statistics = np.ma.filled(np.ma.asarray(statistic, np.float64), np.nan)
    return HostOutcome(statistics.item() if statistics.size == 1 else np.nan, min(value, 1.0), {})


@pytree
class PermutationTest(ResamplingMethod, WrapsCode):
    """Turns any statistic into an exact test, by ranking it among its values on relabelled rows.

    With B relabellings, of which c reach the observed statistic, the p-value is (1 + c) / (1 + B). They are evaluated
    one at a time, so the test needs little more memory than the statistic.

    Attributes:
        statistic: called as `statistic(x, y, **params)` and written in `jax.numpy`. Larger must mean more different.
            It gets (n, d) and (m, d) arrays whose rows are in random order. Pairs keep their places.
        params: further arguments of the statistic. `sweep=` can vary them by name. Floats and arrays are traced, and
            integers and strings are compiled in.
        permutations: B.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> def gap(x, y, p):
        ...     return (abs(x.mean(0) - y.mean(0)) ** p).sum()
        >>> method = cj.methods.PermutationTest(gap, params={"p": 1.0})
        >>> cj.two_sample_test(np.arange(30), np.arange(30) + 30, method, rng=0).pvalue
        0.001
    """

    min_rows = 1
    revision = 2
    invariance = None
    exact_sizes = True
    schemes = ("independent", "groups", "pairs", "strata")

    statistic: Callable[..., Array] = static(rule=CALLABLE)
    params: dict[str, object] | None = traced(default=None, rule=PARAMS)

    @property
    def label(self) -> str:
        return function_name(self.statistic)

    @property
    def title(self) -> str:
        return f"the permutation test of {self.label}"

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 16 * DRAWN_CELLS + 12 * (shape.n + shape.m) * _DRAWS_A_BLOCK

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        return {}  # The blocks of draws follow from their number.

    def test(self, key: Array, batch: Batch) -> Outcome:
        order_key, null_key = subkeys(key, 2)
        n, m = (int(count) // batch.group for count in batch.counts)
        # With the pooled rows in random order the test is exact even if the statistic, or its rounding, depends on it.
        design, places = batch.units().design, indices(n + m)
        order = design.mixed_order(order_key, n + m)
        units = at(batch.rows.reshape(-1, batch.group, batch.d), order)
        blocks = ceil_div(self.permutations + 1, _DRAWS_A_BLOCK)
        draws = ceil_div(self.permutations + 1, blocks)

        def of_labelling(is_x: Array) -> Array:
            rows = at(units, jnp.zeros_like(places).at[design.places(is_x, n)].set(places, unique_indices=True))
            return self._evaluate(rows[:n].reshape(-1, batch.d), rows[n:].reshape(-1, batch.d))

        def of_block(block: Array) -> Array:
            labeller = design.labeller(jax.random.fold_in(null_key, block), (n, m), n + m, draws)
            observed = (block == 0) & (indices(draws) == 0)
            drawn = labeller.label(labeller.start, places, order)[1]
            return map_draws(of_labelling, jnp.where(observed[:, None], (order < n)[None], drawn.T))

        return outcome_of(lax.map(of_block, indices(blocks)).ravel()[: self.permutations + 1])

    def _evaluate(self, x: Array, y: Array) -> Array:
        try:
            value = self.statistic(x, y, **(self.params or {}))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{self.label} must be written with jax.numpy, and may not branch on the data or on a float among "
                "its params. For NumPy code, wrap a function that returns a p-value in NumpyMethod."
            ) from error
        if isinstance(value, tuple | list | None) or jnp.size(value) != 1:
            raise TypeError(f"{self.label} must return one number; got {value!r}. Sum or maximise over the features.")
        return jnp.asarray(value, jnp.float32).reshape(())
