"""Thin nodes, their parameters and their messages. Nothing else imports rclpy."""
