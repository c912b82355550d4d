"""Task execution: the scheduler, the executors, and the code that runs on workers."""
