"""One importer for each family of checkpoints."""
