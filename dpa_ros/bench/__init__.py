"""Benchmarks: what `unet_bench` and `dpa bench` measure, and how they report it."""
