"""Running a command as a job on a remote cluster, through Ray's Jobs API."""
