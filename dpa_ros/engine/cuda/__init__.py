"""The `cuda-graph` and `cuda-persistent` engines: everything between a plan and the kernels in csrc/."""
