"""One job's progress: stages, arrays, retries and estimates. No I/O and no clock."""
