"""`unet_bench`, made to wait for a subscriber. On its own it publishes once and ends, perhaps before it is found."""

import sys
import time

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.duration import Duration

from dpa_ros.cli.unet_bench import main
from dpa_ros.ros.tools.bench_node import BenchNode


def publish_when_subscribed(node, report, publish=BenchNode.publish):
    (publisher,) = (publisher for publisher in node.publishers if publisher.msg_type is DiagnosticArray)
    while not publisher.get_subscription_count():
        time.sleep(0.01)
    publish(node, report)
    publisher.wait_for_all_acked(Duration(seconds=60))


if __name__ == "__main__":
    BenchNode.publish = publish_when_subscribed
    sys.exit(main())
