"""How much of the level each statistic of the fused test gets. Weights change the power, never the level.

They were fitted on about 80 problems, to narrow the largest gaps to the best other test, and then rounded. The
mean gets much because Hotelling's test is hard to match there; elsewhere a little is enough to lead.
"""

import numpy as np

KERNEL_WIDTHS = ("narrowest", "narrow", "wide", "widest")
# A weight for each of these numbers of features, in about percent. Others interpolate in log d.
_FEATURES = (1, 2, 5, 20, 100)
_WEIGHTS: dict[str, dict[str, tuple[float, ...]]] = {
    "location": {
        "score": (3, 2, 2, 2, 2),
        "value": (32, 8, 5, 5, 4),
        "rank": (12, 3, 2, 2, 1),
        "given the others": (0, 6, 14, 7, 2),
    },
    "spread": {"score": (2, 0.8, 2, 2.5, 3), "rank": (5, 0.8, 1.5, 1.5, 1)},
    "tails": {"score": (2, 1, 3, 2.5, 2)},
    "shape": {"4 waves": (1.5, 0.6, 1.5, 2, 2), "8 waves": (2, 0.8, 3, 3, 3), "16 waves": (1.5, 1.5, 3, 0, 0)},
    "all locations": {
        "one way": (0, 1.5, 1.5, 1.5, 1.5),
        "scores": (0, 2, 2, 2.5, 3),
        "values": (0, 5, 5, 9, 15),
        "whitened": (0, 10, 13, 16, 25),
    },
    "all spreads": {"one way": (0, 0.6, 1.5, 2, 2), "scores": (0, 0.4, 1.5, 1.5, 1.5)},
    "principal axes": {"location": (0, 0.5, 1, 1, 1.5), "spread": (0, 0.4, 1, 1.5, 2)},
    "radius": {"location": (0, 0.3, 1, 1, 1), "spread": (0, 0.3, 1, 1, 1), "tails": (0, 0.3, 1, 1, 1)},
    "isolation": {"location": (0, 0.3, 1, 1, 1), "spread": (0, 0.3, 1, 1, 1), "tails": (0, 0.3, 2.5, 2, 1)},
    "correlation": {"score": (0, 0.6, 2, 3, 2)},
    "all correlations": {"one way": (0, 0.2, 1.5, 1.5, 1), "scores": (0, 0.2, 1.5, 1.5, 1.5)},
    "interaction": {
        "2 waves": (0, 0.8, 2, 2, 2),
        "4 waves": (0, 1, 2, 2, 0),
        "6 waves": (0, 20, 1, 1, 0),
        "8 waves": (0, 1.5, 1, 1, 0),
    },
    "density": {
        "narrowest": (2, 2, 4, 4, 4),
        "narrow": (2, 9, 4, 5, 4),
        "wide": (4, 16, 6, 6, 5),
        "widest": (28, 1.5, 4, 6, 7),
    },
    "neighbours": {"nearest": (0.5, 1.5, 1.5, 1, 1), "near": (0.5, 1.5, 1.5, 1, 1)},
    "region": dict.fromkeys(KERNEL_WIDTHS, (0.8, 0.5, 0.9, 0.9, 0.8)),
}
# The shares of a density statistic's sums, by how many of the kernel's leading components each takes in.
COMPONENT_SHARES = {3: 0.1, 8: 0.15, 20: 0.25, 50: 0.35, 120: 0.15}
KINDS = tuple(_WEIGHTS)


def prior_weight(name: tuple[str, str], d: int) -> float:
    return float(np.interp(np.log(d), np.log(_FEATURES), _WEIGHTS[name[0]][name[1]]))
