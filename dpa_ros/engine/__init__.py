"""The engines that run a model: each turns one observation and its noise into a horizon of actions."""
