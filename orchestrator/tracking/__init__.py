"""The journal of a job, and its views."""
