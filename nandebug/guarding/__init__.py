"""`guard`: run a step natively, check what it leaves, and replay it under the recorder when a check fails."""
