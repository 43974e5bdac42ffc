"""The launcher's side of a job, which leads the nodes."""
