"""The resource manager is a pure state machine in `core`, and the shell around it."""
