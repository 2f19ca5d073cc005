"""This package tells users that their jobs have begun or ended, by the operator's notifier."""
