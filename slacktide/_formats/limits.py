"""Lists the resource limits that a job can carry."""

# The soft limits that travel, by their names in setrlimit(2). Those on real-time priority, nice
# values and the number of processes describe an account on one host, so the node's own stay.
LIMITS = (
    "as", "core", "cpu", "data", "fsize", "memlock", "nofile", "rss", "stack",
)  # fmt: skip
UNLIMITED = -1
