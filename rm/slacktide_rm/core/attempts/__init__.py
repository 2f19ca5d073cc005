"""This room has the attempts that are under way, and what their endings mean."""
