"""The checker, PushT and benchmark nodes."""
