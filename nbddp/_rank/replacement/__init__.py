"""A rank's part in giving its variables to new ranks, and in taking another rank's place."""
