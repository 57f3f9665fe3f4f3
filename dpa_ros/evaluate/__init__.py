"""Scoring policies on PushT."""
