"""In the process that trains: watch loaders, loops and optimizers."""
