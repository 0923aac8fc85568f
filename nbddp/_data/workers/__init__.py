"""The worker processes of nbddp.DataLoader."""
