"""This package has the phases of one scheduling pass."""
