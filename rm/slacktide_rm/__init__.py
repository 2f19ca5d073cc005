"""The resource manager: a pure state machine in `core`, and the shell around it."""
