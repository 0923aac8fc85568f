"""What nbddp leaves on a machine, and how it is taken away: folders and processes."""
