"""`python -m dpa_ros` is `dpa`."""

import sys

from dpa_ros.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
