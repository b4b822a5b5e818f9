"""Figure 1 of Lopez-Paz and Oquab, with every test at its defaults."""

from importlib import resources
from typing import Any

import pandas as pd

from c2st_jax.problems import GaussianNull, Sinusoid, StudentT
from c2st_jax.studies.power import power

ALPHA = 0.05
PROBLEMS = {"gaussian_null": GaussianNull(), "student_t": StudentT(), "sinusoid": Sinusoid()}


def paper_points() -> pd.DataFrame:
    """One row for each point of the paper's figure."""
    with resources.files(__package__).joinpath("figure1_paper.csv").open() as file:
        return pd.read_csv(file, comment="#").rename(columns={"rejection_rate": "paper_rejection_rate"})


def run_figure1(trials: int, seed: int, **execution: Any) -> pd.DataFrame:
    """The paper's points, with our rejection rate and its interval beside each."""
    panels = []
    for _, points in paper_points().groupby("panel"):
        varied = points.varied.iloc[0]
        study = power(
            PROBLEMS[points.problem.iloc[0]],
            list(points.test.unique()),
            n=points.n.unique(),
            sweep={} if varied == "n" else {varied: points[varied].unique()},
            trials=trials,
            alpha=ALPHA,
            rng=seed,
            **execution,
        )
        ours = study.table.rename(columns={"method": "test", "power": "rejection_rate"})
        ours = ours[["test", varied, "rejection_rate", "ci_low", "ci_high", "trials", "failed"]]
        panels.append(points.merge(ours, on=["test", varied], validate="one_to_one"))
    return pd.concat(panels, ignore_index=True)
