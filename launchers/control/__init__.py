"""The launcher's side of a job: the supervisor, and its connections to the nodes."""
