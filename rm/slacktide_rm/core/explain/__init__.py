"""This package has the words in which `why` explains a task or a node."""
