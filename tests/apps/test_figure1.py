import pytest
from support import most_rejections

from c2st_jax.apps.figure1 import run_figure1


@pytest.mark.slow
def test_figure1_matches_the_paper():
    table = run_figure1(trials=500, seed=0, progress=False)
    table["gap"] = table.rejection_rate - table.paper_rejection_rate
    null, power = table[table.panel == "a"], table[table.panel != "a"]
    print(
        power.groupby("test")[["rejection_rate", "paper_rejection_rate"]]
        .mean()
        .assign(worst=power.groupby("test").gap.min())
    )
    print(power[power.gap.abs() > 0.08].to_string())
    assert table.failed.sum() == 0
    assert (500 * null.rejection_rate).max() <= most_rejections(500, 0.05, len(null))
    assert power.gap.min() >= -0.15
    assert power.groupby("test").gap.mean()[["c2st_nn", "c2st_knn", "me", "mmd_linear"]].min() >= -0.02
