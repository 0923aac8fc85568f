"""Make the stock tools work with notebook definitions: multiprocessing, executors and torch's DataLoader."""
