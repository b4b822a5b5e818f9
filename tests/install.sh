#!/usr/bin/env bash
# Installs the package from a wheel, then from a git URL, and runs it outside the checkout.
set -euo pipefail
python=$1
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"$python" -m build --wheel --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m venv env
seq 1 40 >a.csv
seq 31 70 >b.csv
for source in dist/*.whl "git+file://$root"; do
    env/bin/pip uninstall --quiet --yes c2st-jax 2>/dev/null
    env/bin/pip install --quiet --no-compile "$source"
    env/bin/c2st test a.csv b.csv --method ks --json --no-cache >result.json
    env/bin/python - <<'PYTHON'
import importlib.metadata, importlib.resources, json, math
import c2st_jax
from c2st_jax.apps.figure1 import paper_points

assert "site-packages" in c2st_jax.__file__
assert importlib.metadata.version("c2st-jax") == c2st_jax.__version__
assert (importlib.resources.files(c2st_jax) / "py.typed").is_file()
assert math.isclose(json.load(open("result.json"))["statistic"], 0.75, rel_tol=1e-6)
assert len(paper_points()) == 180
assert c2st_jax.c2st(range(40), range(100, 140), epochs=5, rng=0).accuracy > 0.9
PYTHON
    echo "installs and runs from $source"
done
