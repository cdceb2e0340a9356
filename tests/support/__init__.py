"""Reference implementations, data generators and assertions that test modules share."""
