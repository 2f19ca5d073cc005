"""What `make cluster` runs. It is not part of the installed package."""
