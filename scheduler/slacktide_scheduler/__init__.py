"""Scheduling policy: whose task goes next, where, and what gives way. No I/O and no clock."""
