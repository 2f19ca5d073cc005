"""A batch scheduler for cores that come and go."""
