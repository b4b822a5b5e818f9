"""A program or a stored trial is reused only when it is certain to be the same, on every version of JAX."""

import contextlib
import dataclasses
import functools
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import released_calls
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from support import count_trials, study

import c2st_jax as cj
from c2st_jax.engine import patches, programs, stacking
from c2st_jax.engine import programs as traces
from c2st_jax.methods import Hotelling, NumpyMethod
from c2st_jax.numerics import permutations

pytestmark = pytest.mark.compiles

# Past 256 floats, JAX 0.12 passes a constant as a hidden argument.
LENGTH = 300
ZEROS = cj.problems.JaxSampler(lambda key, n, m: (jnp.zeros(n), jnp.zeros(m)))
PAIRED_ZEROS = dataclasses.replace(ZEROS, paired=True)
SETTINGS = types.SimpleNamespace(read=None)


def reporting(read):
    """A method whose statistic is `read(places)`. The places depend on the data, so no constant is folded."""
    return lambda key, x, y: cj.Outcome(statistic=read(jnp.int32(x[0, 0]) + 7), log_pvalue=-1.0)


def first_of_x(key, x, y):
    return cj.Outcome(statistic=x[0, 0], log_pvalue=-1.0)


def drawing(read):
    def sample(key, n, m):
        return jnp.full(n, read(jnp.int32(jax.random.key_data(key)[0] * 0) + 7)), jnp.zeros(m)

    return cj.problems.JaxSampler(sample)


def holding(value, convert=np.asarray):
    """A table whose entry 7 is the value."""
    return convert(np.where(np.arange(LENGTH) == 7, value, 0).astype(np.float32))


def in_a_closure(value):
    table = holding(value, jnp.asarray)
    return lambda i: table[i]


def in_a_nested_jit(value):
    return jax.jit(in_a_closure(value))


def in_a_jit_in_a_loop_in_a_branch(value):
    inner = in_a_nested_jit(value)
    return lambda i: jax.lax.cond(i > 0, lambda: jax.lax.fori_loop(0, 1, lambda _, a: inner(i), 0.0), lambda: 0.0)


def in_a_numpy_array_under_a_custom_derivative(value):
    table = holding(value)
    read = jax.custom_jvp(jax.jit(lambda i: jnp.take(table, jnp.int32(i))))
    read.defjvp(lambda primals, tangents: (read(*primals), 0.0))
    return lambda i: read(jnp.float32(i))


def in_the_choice_among_equal_constants(value):
    readers = [in_a_nested_jit(each) for each in range(10)]
    return lambda i: [read(i) for read in readers][value]


def in_a_patched_function(value):
    SETTINGS.read = in_a_nested_jit(value)
    return lambda i: SETTINGS.read(i)


READERS = [
    in_a_closure,
    in_a_nested_jit,
    in_a_jit_in_a_loop_in_a_branch,
    in_a_numpy_array_under_a_custom_derivative,
    in_the_choice_among_equal_constants,
    in_a_patched_function,
]


@cj.pytree
class ByType(cj.AbstractMethod):
    option: object = cj.static(default=1)

    def test(self, key, batch):
        return cj.Outcome(statistic=float([int, bool, float].index(type(self.option))), log_pvalue=-1.0)


def in_one_design(value):
    @cj.pytree
    class OneBranch(cj.AbstractMethod):
        schemes = ("independent", "pairs")

        def test(self, key, batch):
            return cj.Outcome(statistic=float(value) if batch.rule.stratified else -1.0, log_pvalue=-1.0)

    return PAIRED_ZEROS, OneBranch()


def in_a_change_of_units(value):
    @cj.pytree
    class Rescaled(cj.AbstractMethod):
        invariance = "similarity"

        def test(self, key, batch):
            return cj.Outcome(statistic=1.0, log_pvalue=-1.0)

        def restore_statistics(self, statistics, units):
            return value * statistics

    return cj.problems.NumpySampler(lambda rng, n, m: (np.zeros(n), np.zeros(m))), Rescaled()


# Each gives a problem and a method whose statistic is the value.
CHANGES = {
    **{f"method, {each.__name__}": lambda value, each=each: (ZEROS, reporting(each(value))) for each in READERS},
    **{f"sampler, {each.__name__}": lambda value, each=each: (drawing(each(value)), first_of_x) for each in READERS},
    "a branch for one design": in_one_design,
    "a change of units": in_a_change_of_units,
}


def statistic(problem, method, **options):
    (value,) = set(study(problem, {"own": method}, **{"n": 4, "trials": 2} | options).statistics[0])
    return value


@pytest.mark.parametrize("change", CHANGES)
def test_when_one_thing_changes_the_answer_follows_and_a_checkpoint_knows(change, tmp_path, monkeypatch):
    first, second = np.random.default_rng(list(change.encode())).choice(10, 2, replace=False).tolist()
    ran = count_trials(monkeypatch)
    assert statistic(*CHANGES[change](first), checkpoint=tmp_path) == first
    assert statistic(*CHANGES[change](second)) == second
    with pytest.raises(ValueError, match="its code, or a value that it reads, has changed"):
        statistic(*CHANGES[change](second), checkpoint=tmp_path)
    ran.clear()
    assert statistic(*CHANGES[change](first), checkpoint=tmp_path, trials=3) == first
    assert sum(ran) == 1


def test_equal_constants_still_share_a_program(compiled):
    x = np.zeros(4)
    assert [cj.two_sample_test(x, x, reporting(in_a_nested_jit(v))).statistic for v in (1, 2, 1)] == [1, 2, 1]
    assert len(compiled) == 2


def test_a_program_is_not_reused_once_its_array_has_been_refilled():
    def answer(table):
        return cj.two_sample_test(x, x, reporting(jax.jit(lambda i: jnp.take(table, i)))).statistic

    # JAX shares the memory of an array that is aligned to 64 bytes.
    x, room = np.zeros(4), np.zeros(LENGTH + 16, np.float32)
    table = room[-room.ctypes.data % 64 // 4 :][:LENGTH]
    table[7] = 21
    assert answer(table) == 21
    table[7] = 22
    assert [answer(table), answer(holding(21))] == [22, 21]


def test_a_dropped_program_is_not_rebuilt_from_new_code_under_its_old_name(compiled):
    gain, values = [2.0], np.ones(3, np.float32)

    def program():
        return programs.Program(lambda a: gain[0] * a, (values,), jax.local_devices()[0], None)

    old = program()
    old(values)
    programs._live.clear()
    gain[0] = 3.0
    old(values)
    gain[0] = 2.0
    assert program()(values)[0] == 2


def test_an_argument_that_the_jaxpr_does_not_show_leaves_a_program_without_a_digest():
    traced = jax.jit(lambda a: a + 1).trace(np.zeros(3, np.float32))
    lowered = traced.lower()
    hidden = lowered.as_text().replace("@main(", "@main(%hidden: tensor<300xf32>, ")
    assert traces.trace_digest(traces.Constants(traced), lowered)
    assert not traces.trace_digest(
        traces.Constants(traced), types.SimpleNamespace(as_text=lambda: hidden, args_info=lowered.args_info)
    )


def test_an_edited_branch_for_pairs_is_refused(tmp_path):
    released_calls.on_pairs(tmp_path)
    with pytest.raises(ValueError, match="its code, or a value that it reads, has changed"):
        released_calls.on_pairs(tmp_path, paired_gain=9.0, trials=32)


def test_a_problem_that_now_draws_pairs_is_another_problem(tmp_path):
    def problem(scheme):
        return cj.pytree(type("Mine", (cj.problems.MeanShift,), {"drawn_as": lambda *_: scheme}))()

    method, paired = in_one_design(1)[1], cj.problems.PairedShift().drawn_as(4, 4)
    statistic(problem(cj.Shape(4, 4, 1).scheme), method, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another problem: its code"):
        statistic(problem(paired), method, checkpoint=tmp_path)


def test_keep_sees_the_details_of_the_design(tmp_path):
    @cj.pytree
    class Detailed(cj.AbstractMethod):
        schemes = ("independent", "pairs")

        def test(self, key, batch):
            details = {"of_pairs" if batch.rule.stratified else "of_rows": batch.rows[0]}
            return cj.Outcome(statistic=0.0, log_pvalue=-1.0, details=details)

    options = {"n": 4, "trials": 2, "checkpoint": tmp_path, "keep": ["of_pairs", "of_rows"]}
    for _ in range(2):
        found = study({"rows": ZEROS, "pairs": PAIRED_ZEROS}, Detailed(), **options)
        assert (
            [*map(list, found.details)] == [*map(list, cj.Study.load(tmp_path).details)] == [["of_rows"], ["of_pairs"]]
        )


def lying(self, key, batch):
    from c2st_jax import Outcome  # its code also runs among another module's names

    return Outcome(statistic=-5.0, log_pvalue=-50.0)


@contextlib.contextmanager
def with_other_code(function, other):
    before, function.__code__ = function.__code__, other.__code__
    yield
    function.__code__ = before


PATCHES = {
    "a method": lambda: mock.patch.object(Hotelling, "test", lying),
    "an inherited method": lambda: mock.patch.object(Hotelling, "run", lying),
    "a helper": lambda: mock.patch.object(cj.kit, "report", return_value=lying(None, None, None)),
    "a constant": lambda: mock.patch.object(permutations, "EPS", 1.0),
    "a function of JAX": lambda: mock.patch.object(jnp, "rint", lambda a: a + 9),
    "the code of a function": lambda: with_other_code(Hotelling.test, lying),
}
X, Y = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 20, 1))


def answer():
    result = cj.two_sample_test(X, Y, "hotelling", rng=0)
    return result.statistic, result.pvalue


@pytest.mark.parametrize(
    "patch", [name if i < 3 else pytest.param(name, marks=pytest.mark.costly) for i, name in enumerate(PATCHES)]
)
def test_a_patched_built_in_runs_as_patched_and_is_never_stored(patch, tmp_path, monkeypatch):
    right = answer()
    with monkeypatch.context() as setting, PATCHES[patch]():
        setting.setenv("C2ST_CACHE", str(tmp_path))
        assert answer() != right
    assert not list(tmp_path.iterdir())
    assert patches.is_unpatched()
    assert answer() == right


def test_a_patched_built_in_does_not_share_a_checkpoint_with_the_real_one(tmp_path):
    options = {"n": 30, "trials": 32, "checkpoint": tmp_path}
    with PATCHES["a method"]():
        study(cj.problems.MeanShift(2, 0.5), "hotelling", **options)
    with pytest.raises(ValueError, match="do not repeat"):
        study(cj.problems.MeanShift(2, 0.5), "hotelling", **options)


PATCHED_BEFORE_IMPORT = """
import sys, unittest.mock, jax.numpy as jnp
with unittest.mock.patch.object(jnp, "rint", lambda a: a) if sys.argv[1:] else unittest.mock.MagicMock():
    import c2st_jax, optax, pkgutil
    from c2st_jax.engine import patches
    every = {each.name for each in pkgutil.walk_packages(c2st_jax.__path__, "c2st_jax.")}
    late = {name for name in every if name.startswith(patches._TRACED)} - patches._record.modules - {*patches._UNTRACED}
    print(patches.is_unpatched(), *sorted(late))
"""


@pytest.mark.costly
def test_every_traced_module_is_watched_and_an_earlier_patch_of_jax_is_seen():
    plain, patched = (
        subprocess.check_output([sys.executable, "-c", PATCHED_BEFORE_IMPORT, *flag], text=True).split()
        for flag in ([], ["patched"])
    )
    assert plain == ["True"]
    assert patched[0] == "False"


def test_optax_is_not_trusted_if_it_is_patched_when_first_seen(monkeypatch):
    import optax

    source = "".join(path.read_text() for path in Path(cj.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"optax\.(\w+)\(", source)) == set(patches._OF_OPTAX)
    monkeypatch.setattr(patches, "_record", patches._Record())
    for other in (optax.set_to_zero, functools.partial(optax.scale_by_adam, eps=1e9)):
        with mock.patch.object(optax, "scale_by_adam", other):
            assert not patches.is_unpatched()
    assert patches.is_unpatched()


def test_no_cache_can_carry_a_patch_into_a_later_program():
    traced = [sys.modules[name] for name in patches._record.modules if name.startswith("c2st_jax.")]
    cached = {value.__module__ for module in traced for value in vars(module).values() if hasattr(value, "cache_clear")}
    assert cached <= {
        "c2st_jax.apps.ranking.extractors"
    }  # its weights are arguments, and its programs are never stored


def test_edited_jax_code_runs_again_when_an_upgrade_leaves_no_trace_to_compare(tmp_path, monkeypatch):
    def problem(share):
        return cj.problems.JaxSampler(lambda key, n, m: (jnp.full(n, jax.random.uniform(key) < share, float),) * 2)

    options = {"n": 4, "trials": 500, "chunk_size": 500}  # in one chunk, trials 0 to 7 are stored first
    uniform = cj.problems.JaxSampler(lambda key, n, m: (jnp.full(n, jax.random.uniform(key)),) * 2)
    # Below this share the edit changes none of the eight trials that a checkpoint repeats.
    share = float(study(uniform, first_of_x, **options).statistics[0, :8].min())
    before = study(problem(0.0), first_of_x, checkpoint=tmp_path, **options)
    monkeypatch.setattr("c2st_jax.studies.storage.checkpoint.source_name", lambda: "another")
    with pytest.warns(UserWarning, match="is not what it was.*run again"):
        found = study(problem(share), first_of_x, checkpoint=tmp_path, **options)
    assert found.statistics.sum() > before.statistics.sum() == 0
    np.testing.assert_array_equal(found.statistics, study(problem(share), first_of_x, **options).statistics)


def test_equal_sets_of_other_types_have_other_structures():
    assert len({stacking.flatten(ByType(frozenset([item])))[1] for item in (1, 1.0, True, 1)}) == 3


def test_equal_values_of_other_types_are_other_settings(tmp_path):
    options = {"n": 4, "trials": 2, "checkpoint": tmp_path}
    study(ZEROS, ByType(), sweep={"option": [1]}, **options)
    for found in (study(ZEROS, ByType(), sweep={"option": [1, True, 1.0]}, **options), cj.Study.load(tmp_path)):
        assert found.statistics[:, 0].tolist() == [0, 1, 2]
        assert [*map(type, found.table.option)] == [int, bool, float]
        assert [*found.pivot()] == [f"ByType (option={text})" for text in ("1", "True", "1.0")]


def test_types_count_in_a_samplers_params_and_in_a_registered_dataclass():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Typed:
        fixed: object = dataclasses.field(metadata={"static": True})
        leaf: object

        def __call__(self, key, x, y):
            is_real = jnp.issubdtype(self.leaf.dtype, jnp.floating)
            return cj.Outcome(statistic=x[0, 0] + 2 * isinstance(self.fixed, float) + is_real, log_pvalue=-1.0)

    problem = cj.problems.JaxSampler(
        lambda key, n, m, flag: (jnp.full(n, 4.0 * (flag is True)), jnp.ones(m)), {"flag": 1}
    )
    found = study(problem, Typed(1, 1), n=4, trials=1, sweep={"flag": [1, True], "fixed": [1, 1.0], "leaf": [1, 1.0]})
    assert found.statistics[:, 0].tolist() == [*range(8)]
    assert found.pivot().shape == (2, 4)
    assert found.pivot().index.is_unique


def test_an_estimators_one_feature_is_not_all_of_them():
    problem, options = cj.problems.SparseChange(d=19, shift=3.0), {"n": 30, "trials": 30, "workers": 1}
    for given in (1, 1.0):
        tree = DecisionTreeClassifier(max_depth=1, max_features=given)
        found = study(problem, {"tree": tree}, sweep={"max_features": [1, 1.0]}, **options)
        assert found.table.power[0] < 0.5 < found.table.power[1]
        assert repr(found.best_method().params["max_features"]) == "1.0"
        assert found.summary().fields.item() == "max_features=1.0"


def test_a_swept_estimator_keeps_its_own_parameters():
    trees = [DecisionTreeClassifier(min_samples_leaf=leaf) for leaf in (1000, 1)]
    options = {"n": 30, "trials": 8, "workers": 1, "sweep": {"estimator": [*trees, LogisticRegression()]}}
    assert study(cj.problems.OneFeature(value=9.0), trees[0], **options).table.power.tolist() == [0, 1, 1]


def rarely(pvalue, edge=2.0):
    return NumpyMethod(lambda x, y: pvalue if x[0] > edge else 0.5)


def rarely_by_config(pvalue):
    config = {"pvalue": pvalue}
    return NumpyMethod(lambda x, y: config["pvalue"] if x[0] > 2 else 0.5)


def with_outliers(share):
    return cj.problems.NumpySampler(lambda rng, n, m: (np.full(n, 9.0 * (rng.random() < share)), np.zeros(m)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((cj.problems.OneFeature(), rarely(0.01)), (cj.problems.OneFeature(), rarely(0.9))),
        ((cj.problems.OneFeature(), rarely_by_config(0.01)), (cj.problems.OneFeature(), rarely_by_config(0.9))),
        ((with_outliers(0.001), rarely(0.01)), (with_outliers(0.01), rarely(0.01))),
    ],
    ids=["a closure", "a dict", "a sampler"],
)
def test_an_edit_that_the_first_trials_do_not_show_runs_them_again(before, after, tmp_path):
    options = {"n": 4, "trials": 1000, "workers": 1, "chunk_size": 1000}
    old, fresh = study(*before, checkpoint=tmp_path, **options).pvalues, study(*after, **options).pvalues
    assert (old == fresh)[0, :8].all()
    assert (old != fresh).any()
    with pytest.warns(UserWarning, match="is not what it was.*run again"):
        np.testing.assert_array_equal(study(*after, checkpoint=tmp_path, **options).pvalues, fresh)
    np.testing.assert_array_equal(study(*before, checkpoint=tmp_path, **options).pvalues, old)


def test_new_names_and_a_growing_log_are_no_edit(tmp_path):
    log, limit = [], 2.0

    def first(x, y):
        log.append(1)
        return 0.01 if x[0] > limit else 0.5

    def renamed(a, b):
        """With a docstring."""
        log.append(1)
        return 0.01 if a[0] > limit else 0.5

    for function, calls in ((first, 40), (renamed, 48)):
        study(cj.problems.OneFeature(), {"own": NumpyMethod(function)}, n=4, trials=40, workers=1, checkpoint=tmp_path)
        assert len(log) == calls


MESH = """
import jax, numpy as np, c2st_jax as cj, sys
x, y = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 20, 1))
def own(key, x, y):
    return cj.Outcome(statistic=x.mean(), log_pvalue=-1.0, details={"first": x[0]})
jax.set_mesh(mesh := jax.make_mesh((2,), ("rows",)))
result = cj.batch_test([x], [y], "hotelling", rng=0)
options = dict(n=9, trials=70, rng=0, progress=False, checkpoint=sys.argv[1], keep="first")
finished = [cj.power(cj.problems.MeanShift(), own, **options).finished.all() for _ in range(2)]
print(*result.statistic, *result.pvalue, all(finished), jax.sharding.get_mesh() == mesh)
"""


@pytest.mark.costly
@pytest.mark.cpu
def test_a_mesh_of_the_users_is_set_aside_and_kept(tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "C2ST_CACHE": str(tmp_path / "store")}
    for _ in ("with an empty store", "with a filled one"):
        printed = subprocess.check_output([sys.executable, "-c", MESH, tmp_path / "run"], env=environment, text=True)
        assert [*map(float, printed.split()[:2])] == pytest.approx(answer(), rel=1e-4)
        assert printed.split()[2:] == ["True", "True"]


def test_the_store_gives_up_at_once_on_a_folder_that_refuses_files(compiled, tmp_path, monkeypatch):
    attempts, real_open = [], os.open

    def refusing(path, *given, **options):
        if str(tmp_path) not in str(path):
            return real_open(path, *given, **options)
        attempts.append(path)
        raise PermissionError if len(attempts) < 5 else KeyboardInterrupt

    values = np.ones(3, np.float32)
    with monkeypatch.context() as windows:
        windows.setenv("C2ST_CACHE", str(tmp_path))
        windows.setattr(os, "open", refusing)
        windows.setattr("tempfile._os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
        assert programs.Program(lambda a: 2 * a, (values,), jax.local_devices()[0], "key")(values)[0] == 2
    assert len(attempts) == 1
