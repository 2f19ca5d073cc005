"""The phases of one scheduling pass."""
