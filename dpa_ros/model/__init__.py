"""The plain PyTorch model: the `eager` engine, and the reference for all the others."""
