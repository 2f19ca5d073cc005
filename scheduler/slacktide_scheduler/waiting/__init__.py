"""The jobs that wait, and which of them is next."""
