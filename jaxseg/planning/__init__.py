"""From what a user asks for, and what the data is like, to the plan of a run."""
