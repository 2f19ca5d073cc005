"""This package reads capacity traces and workloads, in the forms that people have them."""
