"""`python -m cvmc`."""

import sys

from cvmc.cli import main

if __name__ == "__main__":
    sys.exit(main())
