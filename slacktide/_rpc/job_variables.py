"""Names the variables by which a managed job's task finds its server, without importing gRPC."""

TOKEN_VARIABLE = "SLACKTIDE_JOB_TOKEN"
SERVER_VARIABLE = "SLACKTIDE_JOB_SERVER"
