"""Tells which of a task's variables are true only on the node that set them."""

import re

# A process that starts another on a second node of its task passes on all variables but these.
OF_ONE_NODE = re.compile(
    "SLACKTIDE_(JOB|STAGE|TASK|ATTEMPT|NODES?|NODE_RANK|ADDRESSES|HOSTFILE|CORES|CHECKPOINT"
    "|(MEMORY|TIME)_LIMIT|INPUT(_[0-9]+)?|AGENT_SOCKET|PYTHON|RSH)"
    "|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|TMPDIR|HOSTNAME|XDG_RUNTIME_DIR"
)
