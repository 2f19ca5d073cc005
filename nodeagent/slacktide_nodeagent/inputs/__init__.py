"""This package brings a task's inputs to the node, and tells the RM which ones are here."""
