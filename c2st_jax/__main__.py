import sys

from c2st_jax.cli import main

sys.exit(main())
