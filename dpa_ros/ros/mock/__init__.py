"""The mock robot's nodes."""
