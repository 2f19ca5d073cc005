"""The cluster's state machine. Events and the time go in; records and orders come out."""
