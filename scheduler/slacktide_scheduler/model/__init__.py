"""This package has the nouns of scheduling: resources, work, nodes and queues."""
