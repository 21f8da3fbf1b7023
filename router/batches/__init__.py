"""OpenAI's Files and Batch API: jobs that are kept on disk, and run in the GPUs' idle time."""
