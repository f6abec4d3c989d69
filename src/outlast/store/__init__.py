"""What is kept on disk: the journal and its history, pending requests, and the memory of bad nodes."""
