"""The most that may be asked for. Each is far above real use, and is checked before anything is allocated."""

from c2st_jax.core.host import host_memory

MOST_ROWS = 10**8  # of one sample
MOST_FEATURES = 10**7
MOST_DENSE_CELLS = 5 * 10**8  # of a sparse matrix
MOST_SETTINGS, MOST_CELLS = 10**6, 10**8  # of a study; its cells are settings times trials
MOST_PERMUTATIONS, MOST_HSIC_PERMUTATIONS = 10**7, 10**6
MOST_STEPS = 10**8  # of one training
MOST_UNITS, MOST_LAYERS = 10**6, 1000
MOST_TREES, MOST_TREE_DEPTH = 10**5, 10
MOST_LOCATIONS, MOST_LANDMARKS = 10**4, 10**5
MOST_MATRIX_FEATURES = 4096  # of ME and SCF with a full matrix
MOST_WORKERS, MOST_CHUNK_TRIALS = 4096, 2**20
MOST_GENERATORS, MOST_SAMPLES = 10**4, 256
MOST_RANKED_ROWS, MOST_IMAGE_SIZE = 10**6, 4096


def check_limit(subject: str, count: int, unit: str, most: int, advice: str) -> None:
    if count > most:
        raise ValueError(f"{subject} has {count:,} {unit}, and the limit is {most:,}. {advice}")


def check_room(subject: str, needed: float, advice: str) -> None:
    """`needed` is in bytes, on the host."""
    if needed > (memory := host_memory()):
        raise ValueError(
            f"{subject} would take about {needed / 1e9:.3g} GB, and the limit is this process's {memory / 1e9:.3g} GB "
            f"of memory. {advice}"
        )
