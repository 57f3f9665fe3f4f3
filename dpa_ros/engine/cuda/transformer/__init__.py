"""Both transformers' denoising loop, on one kernel."""
