"""Programs are kept between processes, and nothing that happens to them costs more than a compilation."""

import gc
import os
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2st_jax as cj
from c2st_jax.cli import main
from c2st_jax.engine import programs, store
from c2st_jax.engine.programs import Program

VALUES = np.float32([3, 1, 2])


@pytest.fixture
def folder(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("C2ST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "programs"


def run(gain=2.0, key="ours", values=VALUES):
    """Run a program as a new process would."""
    programs._live.clear()
    program = Program(lambda a: gain * jnp.sort(a), (values,), jax.local_devices()[0], key and (key, gain))
    np.testing.assert_array_equal(program(values), gain * np.sort(values))


def test_a_program_is_compiled_once_and_kept_in_private(folder, compiled):
    run()
    run()
    assert len(compiled) == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("C2ST_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "c2st-jax" / "programs"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert store.folder() == Path.home() / ".cache" / "c2st-jax" / "programs"


def test_whatever_can_change_a_program_changes_its_name(folder, compiled, monkeypatch):
    run()
    run(gain=3.0)
    run(values=VALUES[:2])
    with jax.default_matmul_precision("highest"):
        run()
    with jax.enable_x64(True):
        run()
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    run()
    monkeypatch.setattr(store, "_processor", lambda: ["another"])
    run()
    monkeypatch.setattr(store, "_source_digest", lambda: "edited")
    monkeypatch.setattr(store, "_SOURCE", "edited")
    run()
    monkeypatch.setattr(store, "installed_versions", lambda *_: {"jax": "99"})
    monkeypatch.setattr(store, "_VERSIONS", {"jax": "99"})
    run()
    assert len(compiled) == len(list(folder.iterdir())) == 8 + (jax.default_backend() == "cpu")


def test_numbers_that_print_alike_have_their_own_programs(folder):
    with np.printoptions(precision=3, suppress=True):
        for gain in (1e-4, 4e-4):
            programs._live.clear()
            key = type("Key", (), {"__repr__": lambda _, gain=gain: repr(np.array(gain))})()
            program = Program(lambda a, gain=gain: gain * a, (VALUES,), jax.local_devices()[0], key)
            np.testing.assert_allclose(program(VALUES), gain * VALUES, rtol=1e-6)


def test_nothing_is_kept_once_the_source_has_changed_under_the_process(folder, monkeypatch):
    monkeypatch.setattr(store, "_source_digest", lambda: "upgraded")
    run()
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(path.read_bytes()[:-9]),
        lambda path, other: path.write_bytes(path.read_bytes()[:500] + b"?" + path.read_bytes()[501:]),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, other: path.chmod(0o666),
    ],
    ids=["empty", "cut off", "a changed byte", "another program", "anyone could have written it"],
)
def test_a_bad_file_costs_one_compilation(damage, folder, compiled):
    run()
    (path,) = folder.iterdir()
    run(gain=5.0)
    damage(path, *(set(folder.iterdir()) - {path}))
    run()
    run()
    assert len(compiled) == 3


def test_a_folder_that_cannot_be_used_costs_only_compilations(folder, compiled, monkeypatch):
    run()
    folder.chmod(0o777)
    run()
    run(gain=4.0)
    assert len(list(folder.iterdir())) == 1
    monkeypatch.setenv("C2ST_CACHE", str(next(folder.iterdir())))  # a file
    run()
    assert len(compiled) == 4


def test_a_users_code_is_never_stored(folder):
    run(key=None)
    assert not folder.exists()


def test_the_longest_unused_go_first_and_other_files_stay(folder, compiled, monkeypatch):
    run()
    (first,) = folder.iterdir()
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setattr(store, "_MOST_BYTES", 2.5 * first.stat().st_size)
    for gain in (3.0, 2.0, 4.0, 2.0):
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        run(gain)
    assert len(compiled) == 3
    assert len(list(folder.glob("*.program"))) == 2
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.compiles
def test_the_command_keeps_programs_unless_told_not_to(folder, tmp_path, rng):
    np.save(tmp_path / "x.npy", rng.normal(size=30))
    command, settings = ["test", *[str(tmp_path / "x.npy")] * 2, "--method", "hotelling"], dict(jax.config.values)
    assert main([*command, "--no-cache"]) == 0
    assert not folder.exists()
    programs._live.clear()
    assert main(command) == 0
    assert len(list(folder.iterdir())) == 1
    assert dict(jax.config.values) == settings


FRESH = """
import sys, numpy as np, c2st_jax as cj
x, y = np.random.default_rng(0).normal(size=(2, 40, 2))
calls = {"hotelling": lambda: cj.batch_test([x], [y], "hotelling", rng=0), "c2st_nn": lambda: cj.c2st(x, y, rng=0)}
print([calls[name]().statistic for name in sys.argv[1:]], "flax" in sys.modules)
"""


@pytest.mark.costly
def test_processes_share_the_store_and_load_without_flax(tmp_path):
    """Hotelling's test calls LAPACK, which a process that has lowered nothing has not set up."""
    command = [sys.executable, "-c", FRESH, "hotelling", "c2st_nn"]
    options = {"env": os.environ | {"C2ST_CACHE": str(tmp_path)}, "stdout": subprocess.PIPE, "text": True}
    together = [subprocess.Popen(command, **options) for _ in range(2)]
    (first,) = {process.communicate()[0].rpartition(" ")[0] for process in together}
    assert subprocess.run(command, check=True, **options).stdout == f"{first} False\n"
    assert len(list((tmp_path / "programs").iterdir())) == 2


@pytest.mark.slow
def test_a_program_that_came_from_jaxs_own_cache_still_loads(tmp_path):
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", FRESH, "hotelling"], env=os.environ | environment | {"C2ST_CACHE": place}
        )
        for place in ("off", str(tmp_path), str(tmp_path))
    }
    assert len(printed) == 1


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_live_programs_and_their_mappings_are_bounded(compiled, monkeypatch):
    monkeypatch.setattr(programs, "MOST_LIVE", 4)
    mappings = []
    for gains in (range(1, 9), range(9, 49)):
        for gain in gains:
            Program(lambda a, gain=gain: gain * a, (VALUES,), jax.local_devices()[0], ("gain", gain))(VALUES)
        gc.collect()
        mappings.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert len(*programs._live.values()) == 4
    assert mappings[1] - mappings[0] < 40  # each program has at least three


def test_a_study_with_more_programs_than_may_live_gives_the_same_pvalues(monkeypatch):
    def pvalues():
        options = {"n": 30, "sweep": {"permutations": [99, 999]}, "trials": 70, "rng": 0, "progress": False}
        return cj.power(cj.problems.MeanShift(2, 0.5), "hotelling", **options).pvalues

    expected = pvalues()
    monkeypatch.setattr(programs, "_live", type(programs._live)())
    monkeypatch.setattr(programs, "MOST_LIVE", 1)
    np.testing.assert_array_equal(pvalues(), expected)


def test_an_accelerators_programs_are_named_without_its_number_or_its_host(monkeypatch):
    def card(number, kind="H100"):
        return SimpleNamespace(platform="gpu", device_kind=kind, id=number, client=SimpleNamespace(platform_version=""))

    name = store.name_of("program", card(0))
    monkeypatch.setattr(store, "_processor", lambda: ["another"])
    monkeypatch.setattr(store, "core_count", lambda: 99)
    assert store.name_of("program", card(7)) == name != store.name_of("program", card(0, "A100"))


ON_FOUR_DEVICES = """
import jax, numpy as np, c2st_jax as cj
from c2st_jax.engine import programs
jax.config.update("jax_num_cpu_devices", 4)
built, used, build, call = [], set(), programs.Program.build, programs.Program.__call__
programs.Program.build = lambda *given: built.append(1) or build(*given)
def watched(program, *arguments):
    output = call(program, *arguments)
    used.update(jax.tree.leaves(output)[0].devices())
    return output
programs.Program.__call__ = watched
problem = cj.problems.MeanShift()
found = [cj.power(problem, "hotelling", n=20, trials=256, rng=0, workers=w, progress=False) for w in (4, 1)]
print(len(built), len(used), np.array_equal(found[0].statistics, found[1].statistics))
"""


@pytest.mark.cpu
def test_devices_of_one_kind_compile_a_program_once(tmp_path):
    environment = os.environ | {"C2ST_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", ON_FOUR_DEVICES], env=environment, text=True) == "2 4 True\n"


def test_a_program_that_cannot_be_serialised_warns_once(folder, monkeypatch):
    def refuse(_):
        raise ValueError("Compilation does not support serialization")

    monkeypatch.setattr("jax.experimental.serialize_executable.serialize", refuse)
    store._warn_once_of_no_serialising.cache_clear()
    with pytest.warns(UserWarning, match="each run compiles it again") as caught:
        run(), run(gain=3.0)
    assert len(caught) == 1
