"""From the files that users write to stages and tasks."""
