"""`python -m fuselt`."""

import sys

from fuselt._cli import main

if __name__ == "__main__":
    sys.exit(main())
