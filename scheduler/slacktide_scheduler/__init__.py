"""This package decides whose task goes next, where, and what gives way. It has no I/O or clock."""
