"""A step is what srun starts within a job: one task or many, on any of the job's nodes.

`start` plans it. For a lone task on its own node, srun becomes that task. Otherwise srun is the
`coordinator`, and starts a `runner` on each node, which is the parent of the tasks there.
"""
