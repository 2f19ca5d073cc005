"""This package is `slacktide.Executor`, a job manager whose tasks are warm Python workers."""
