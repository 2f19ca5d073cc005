"""This package records who holds which resources, and what is reserved for whom."""
