"""This package watches for a cloud's notice that it is about to take this machine away."""
