"""Run a policy on camera and joint-state topics, and publish its action chunks.

With `--ros-args -p config:=my_robot.yaml` it moves that robot; add `-p shadow:=true` to command nothing. `dpa init`
writes such a config. With no parameters it drives pusht_sim.
"""

import sys
from functools import partial

from dpa_ros.cli.nodes import node_main

main = partial(node_main, "policy_node", "policy.node", __doc__)

if __name__ == "__main__":
    sys.exit(main())
