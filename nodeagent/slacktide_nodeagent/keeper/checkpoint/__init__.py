"""These helper programs save one task with CRIU and restore it."""
