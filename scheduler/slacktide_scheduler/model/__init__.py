"""The nouns of scheduling: resources, work, nodes and queues."""
