"""One module for each contender. Its `main(job, serve)` runs in a worker process of its own."""
