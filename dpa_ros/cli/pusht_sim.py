"""Play seeded PushT episodes against a policy node, and print their scores."""

import sys
from functools import partial

from dpa_ros.cli.nodes import node_main

main = partial(node_main, "pusht_sim", "tools.pusht_node", __doc__)

if __name__ == "__main__":
    sys.exit(main())
