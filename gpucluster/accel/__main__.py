"""`python -m gpucluster.accel script.py`."""

import sys

from ._runner import main

if __name__ == "__main__":
    main(sys.argv[1:])
