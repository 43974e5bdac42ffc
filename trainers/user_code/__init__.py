"""Running a user's reward or environment. It may hang or crash, so it gets a process that can be killed."""
