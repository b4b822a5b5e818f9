"""Where the pickles of release 0.1 look for `Study`."""

from c2st_jax.studies.study import Study

__all__ = ["Study"]
