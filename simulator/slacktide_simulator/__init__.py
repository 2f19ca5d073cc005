"""The simulator replays traces through the real state machine on a virtual clock."""
