"""Every patch and private name that nbddp relies on, by library."""
