"""A rank's process groups, and the collectives that it has under way in them."""
